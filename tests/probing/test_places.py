from shapeprobe.probing.evidence.sphere_locations import infer_group_names


def test_group_name_is_shared_words_excluding_template():
    names = ["Chile", "Bosnia & Herzegovina", "Korea (North)", "Korea (South)", "Peru"]
    templates = ["Ann had a week in {}.", "Did Bob have a trip in {}?"]
    texts = [template.format(name) for name in names for template in templates]
    assert infer_group_names(texts, [k // 2 for k in range(len(texts))]) == dict(enumerate(names))


def test_group_without_shared_words_is_unnamed_and_long_name_is_truncated():
    names = infer_group_names(["one", "two", "a " + "long " * 20, "Oslo"], [0, 0, 1, 2])
    assert 0 not in names and len(names[1]) == 24 and names[2] == "Oslo"

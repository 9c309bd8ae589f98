import json

import pytest

import shapeprobe as sp
from shapeprobe.studies.causalgym import study
from shapeprobe.studies.causalgym.tasks import TRAIN_PAIRS, TemplateTask, read_tasks

TASK = {
    "templates": ["the {noun}{extra} {vp.verb} on {vp.place}"],
    "label": ["noun", "extra"],
    "result_prepend_space": True,
    "labels": {"one": ["is"], "many": ["are"]},
    "variables": {
        "noun": {"one": ["cat", "big cat"], "many": ["dog"]},
        "extra": {"one": [""], "many": [" a"]},
        "vp.verb": ["sat", "ran"],
        "vp.place": ["mat", "log"],
    },
}


def test_pairs_follow_the_template():
    pairs = TemplateTask.from_entry(TASK).sample_pairs("", seed=0)
    assert list(pairs.slots) == ["noun", "vp.verb", "on", "vp.place"]
    for singular, plural in zip(pairs.texts[: len(pairs)], pairs.texts[len(pairs) :], strict=True):
        assert singular.partition("cat")[2] == plural.removeprefix("the dog a") in (" sat on mat", " ran on log")


def test_published_tasks_sample_disjoint_train_and_test_sets(outside_data):
    tasks = read_tasks(outside_data / "causalgym" / "syntaxgym.json")
    pairs = tasks["agr_sv_num_pp"].sample_pairs("", seed=0)
    assert len(tasks) == 29
    assert not set(pairs.take(range(TRAIN_PAIRS)).texts) & set(pairs.take(range(TRAIN_PAIRS, len(pairs))).texts)


def test_malformed_template_file_is_rejected(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"odd": TASK | {"variables": {}}}))
    with pytest.raises(sp.InputError, match=r"not a CausalGym template file.*task odd"):
        read_tasks(tmp_path / "t.json")


def test_study_resumes_after_interruption(tmp_path, tiny_folder, run, monkeypatch):
    (tmp_path / "t.json").write_text(json.dumps({"first": TASK, "second": TASK | {"templates": ["a {noun} sat"]}}))
    command = ("study", "causalgym", "--data", tmp_path / "t.json", "--model", tiny_folder, "--out", tmp_path / "out")
    score, started = study._score_task, []

    def score_or_interrupt(model, task, seed):
        started.append(task.template[0])
        if len(started) == 2:
            raise KeyboardInterrupt
        return score(model, task, seed)

    monkeypatch.setattr(study, "_score_task", score_or_interrupt)
    assert run(*command)[0] != 0
    status, stdout, _ = run(*command, "--json")
    tasks = json.loads(stdout)["summary"]["tasks"]
    assert (status, started, list(tasks)) == (0, ["t", "a", "a"], ["first", "second"])
    assert all(task["das"] > max(task["probe"], task["mean"]) for task in tasks.values())

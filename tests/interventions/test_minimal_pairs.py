import numpy as np
import pandas as pd
import pytest
import torch
from conftest import WORDS, build_tiny_model, make_tokenizer

import shapeprobe as sp
from shapeprobe.interventions.tokenised_pairs import TokenisedPairs
from shapeprobe.runtime.branches import TreePatcher


def load_language_model(family="gpt2"):
    return sp.load(build_tiny_model(family, "AutoModelForCausalLM"), tokenizer=make_tokenizer())


def make_pairs(count):
    """Create ``count`` pairs whose subjects differ in length. No two pairs share a text."""
    ends = [f" {WORDS[k % 14]} {WORDS[k // 14]}" for k in range(count)]
    sides = ([{"start": "the", "subject": noun, "end": end} for end in ends] for noun in (" cat", " big red dog"))
    return sp.MinimalPairs.of(*sides, answers=("is", "are"))


def compute_reference_log_odds(model, base, source, layer, positions, direction=None):
    """Return the patch's change in the log odds of "are" against "is", with forward hooks on unbatched texts."""
    module, cached = model.body.module, []

    def compute_log_odds(text):
        logits = module(torch.tensor([model.tokenizer(text)["input_ids"]])).logits[0, -1]
        return float(logits[model.tokenizer.convert_tokens_to_ids(["is", "are"])].diff())

    def patch_hidden(block, args, hidden):
        if not cached:
            return cached.append(hidden[0, positions[1]].clone())
        change = cached[0] - hidden[0, positions[0]]
        hidden[0, positions[0]] += change if direction is None else (change @ direction) * direction
        return None

    with torch.no_grad():
        before = compute_log_odds(base)
        with module.transformer.h[layer].register_forward_hook(patch_hidden):
            compute_log_odds(source)
            return compute_log_odds(base) - before


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("The old man sat by it", "The men sat by it", [(" old man", " men"), (" sat", " sat"), (" it", " it")]),
        ("He left, the dog", "He left the dog", [(", the", " the"), (" dog", " dog"), (" dog", " dog")]),
        ("It is a", "It is an", [(" a", " an")] * 3),
    ],
)
def test_slots_are_inferred_from_the_text_difference(first, second, expected):
    pairs = sp.MinimalPairs.of([first], [second], answers=("x", "y"))
    assert [
        (first[slice(*span)], second[slice(*paired_span)]) for span, paired_span in pairs.slots.values()
    ] == expected


@pytest.mark.parametrize(
    ("first", "second", "answers", "message"),
    [
        (["a"], ["b", "c"], ("x", "y"), "their counts are"),
        (["a"], ["a"], ("x", "y"), "the same text"),
        ([{"s": "a"}], [{"t": "b"}], ("x", "y"), "slots of the first"),
        (["a"], ["b"], ("x", [None]), "not a word"),
        (["a cat"], ["a dog"], ("is", "is a"), "same token"),
    ],
)
def test_invalid_pairs_are_rejected(first, second, answers, message):
    with pytest.raises(sp.InputError, match=message):
        sp.patch_sweep(load_language_model(), sp.MinimalPairs.of(first, second, answers=answers))


@pytest.mark.parametrize(
    ("family", "uses_trees"), [("gpt2", True), ("gpt_neox", True), ("bloom", False), ("gemma2", False)]
)
def test_tree_patching_matches_reference_runs(family, uses_trees):
    pairs = TokenisedPairs.from_pairs(load_language_model(family), make_pairs(12))
    sites, positions = ["embed", "block0", "attn1.head2", "block1-block0"], pairs.positions.repeat(1, 3)
    with pairs.runner.freeze_weights():
        patcher = TreePatcher(pairs.runner, sites, (23, pairs.positions[23]))
        prompts, tokens = patcher.select_prompts(range(24)), torch.randint(24, (24, 3))
        assert patcher.uses_trees == uses_trees
        for site, x in prompts.read_values(positions).items():
            delta = torch.randn(x.shape)
            expected = prompts.compute_reference_logits(site, positions, delta, tokens)
            torch.testing.assert_close(
                prompts.prepare_patches(positions).compute_logits(site, delta, tokens), expected, atol=1e-4, rtol=1e-4
            )


@pytest.mark.parametrize(("top_k", "uses_trees"), [(6, False), (7, True)])
def test_tree_patching_is_disabled_beyond_the_sparse_attention_limit(top_k, uses_trees):
    """The longest prompt has seven tokens. This model would pass the check, as a sparse one can by chance."""
    model = sp.load(build_tiny_model("gpt2", "AutoModelForCausalLM", index_topk=top_k), tokenizer=make_tokenizer())
    pairs = TokenisedPairs.from_pairs(model, make_pairs(2))
    with pairs.runner.freeze_weights():
        assert TreePatcher(pairs.runner, ["block0"], (3, pairs.positions[3])).uses_trees == uses_trees


def test_effects_match_reference_hooks_and_search_beats_mean_difference():
    model, pairs = load_language_model(), make_pairs(24)
    alignment = sp.align_pairs(model, pairs, test=[0, 1], sites="block0")
    cells = alignment.table.set_index(["method", "slot"])
    for method in ("das", "probe", "full"):
        direction = alignment.directions.get((method, "block0", "subject"))
        effects = [
            compute_reference_log_odds(model, first_text, second_text, 0, (2, 4), direction)
            - compute_reference_log_odds(model, second_text, first_text, 0, (4, 2), direction)
            for first_text, second_text in zip(pairs.texts[:2], pairs.texts[24:26], strict=True)
        ]
        assert cells["effect"][method, "subject"] == pytest.approx(np.mean(effects) / 2, abs=1e-4)
    assert alignment.scores()["das"] > alignment.scores()["mean"] + 0.1
    assert alignment.scores("arbitrary")["das"] > alignment.scores("arbitrary")["mean"] + 0.1


def test_default_split_rejects_pairs_that_all_share_a_text():
    linked_pairs = sp.MinimalPairs.of(["a cat"] * 9, [f"a {word}" for word in WORDS[3:12]], answers=("is", "are"))
    with pytest.raises(sp.InputError, match="choose them with test="):
        sp.align_pairs(load_language_model(), linked_pairs)


def test_audit_patches_within_pairs_and_scores_per_row_answers():
    """Every pair has its own two answers, given in the order that the model prefers."""
    model, pairs = load_language_model(), make_pairs(60)
    gaps = (logits := sp.intervene(model, pairs.texts, {}))[60:] - logits[:60]
    answer_indices = [
        sorted(np.random.default_rng(k).choice(14, 2, replace=False), key=gap[4:].__getitem__)
        for k, gap in enumerate(gaps)
    ]
    answers = [WORDS[pick[side]] for side in range(2) for pick in answer_indices]
    table = pd.DataFrame(
        {"text": pairs.texts, "dog": [0] * 60 + [1] * 60, "pair_id": [*range(60)] * 2, "next": answers}
    )
    causal = sp.audit(model, table, sites="block1", outputs={"dog": "next"}, cache=False)[0].causal
    expected = np.mean([gap[4 + high] - gap[4 + low] for gap, (low, high) in zip(gaps, answer_indices, strict=True)])
    assert causal.output_auroc == pytest.approx(1) and causal.gap == pytest.approx(expected, rel=1e-3)
    assert causal.site_share == pytest.approx(1, abs=1e-3) and causal.others_divergence > 0
    assert causal.selectivity == pytest.approx(causal.interchange_effect - causal.arbitrary_words_effect)
    with pytest.raises(sp.InputError, match="needs minimal pairs"):
        sp.audit(model, table.drop(columns="pair_id"), sites="block1", outputs={"dog": "next"}, cache=False)


def test_pair_sweep_patches_the_last_token_of_each_slot():
    model, pairs = load_language_model(), make_pairs(1)
    first_text, second_text = pairs.texts
    effect = compute_reference_log_odds(model, first_text, second_text, 0, (2, 4)) - compute_reference_log_odds(
        model, second_text, first_text, 0, (4, 2)
    )
    gap = 2 * compute_reference_log_odds(model, first_text, second_text, 1, (-1, -1))
    sweep = sp.patch_sweep(model, pairs, sites="block*").to_frame()
    assert sweep.loc["block0", "subject"] == pytest.approx(effect / gap, abs=1e-4)
    assert sweep.loc["block1"].tolist() == pytest.approx([0, 1], abs=1e-4)

"""Every batch layout matches unbatched forward passes. ``bench/parity.py`` tests every model family."""

import numpy as np
import pytest
import torch
from architectures import (
    build_causal_model,
    compute_relative_error,
    compute_unbatched_logits,
    create_edge_case_rows,
    measure_parity,
)
from torch import nn

import shapeprobe as sp
from shapeprobe.runtime.capture_job import CaptureJob
from shapeprobe.runtime.inputs import ModelInputs


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "tree"),
        ("qwen3_moe", "tree"),
        ("gpt_oss", "tree"),
        # Recurrent state, convolutions and index-based attention bias each leak between branches.
        ("qwen3_5_text", "padded"),
        ("qwen3_next", "padded"),
        ("lfm2", "padded"),
        ("mpt", "padded"),
    ],
)
def test_branch_leakage_is_detected_despite_duplicates_and_nested_prefixes(family, layout):
    result = measure_parity(build_causal_model(family), create_edge_case_rows())
    assert result.error < 1e-4 and result.layout == layout


@pytest.mark.parametrize("original", [3, 12, 25])
def test_length_dependent_rope_uses_equal_length_batches(original):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": original}
    model = build_causal_model(
        "phi3", original_max_position_embeddings=original, rope_parameters={"rope_type": "longrope", **factors}
    )
    result = measure_parity(model, create_edge_case_rows())
    assert result.error < 1e-4 and result.layout == "equal"


@pytest.mark.parametrize(("family", "layout"), [("gemma2", "padded"), ("axk2", "equal")])
def test_rows_exceeding_attention_window_or_top_k_avoid_trees(family, layout):
    result = measure_parity(build_causal_model(family, window=6), create_edge_case_rows())
    assert result.error < 1e-4 and result.layout == layout


def test_layout_check_is_independent_of_read_positions():
    """The checked rows are read at their first token, where no layout is wrong; the others are not."""
    model, rows = build_causal_model("lfm2"), [[5, 6, 7, 8, 10 + row, 9] for row in range(30)]
    at = [0, *[-1] * 28, 0]
    expected = compute_unbatched_logits(model, rows).reshape(30, 6, -1)[np.arange(30), at]
    assert compute_relative_error(sp.capture(model, rows, sites="logits", at=at)["logits"], expected) < 1e-4


def test_branch_leakage_is_detected_in_half_precision():
    network = sp.load(build_causal_model("lfm2").bfloat16()).body
    assert CaptureJob.prepare(network, ModelInputs.from_values(create_edge_case_rows()), []).loader.layout != "tree"


def test_interacting_rows_run_unbatched():
    class BatchCentredEmbedding(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) - super().forward(ids).mean()

    model, rows = BatchCentredEmbedding(40, 3), [[row, 1, 2, 3] for row in range(30)]
    with torch.no_grad():
        expected = torch.cat([model(torch.tensor([row])).mean(1) for row in rows])
    torch.testing.assert_close(sp.capture(model, rows, sites="output").tensor("output"), expected)

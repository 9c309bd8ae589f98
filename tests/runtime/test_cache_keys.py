"""A stored capture is reused only if its key describes what would run."""

import gc
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import torch
from conftest import build_tiny_model, generate_texts, make_tokenizer
from torch import nn

import shapeprobe as sp
from shapeprobe.data.store.cache import list_cache_entries
from shapeprobe.runtime.capture_job import CaptureJob

TEXTS = generate_texts(12)


@pytest.fixture
def capture_calls(monkeypatch, tmp_path):
    """Return a list with one entry per computed chunk, and isolate the cache in ``tmp_path``."""
    monkeypatch.setenv("SHAPEPROBE_CACHE", str(tmp_path / "cache"))
    original, calls = CaptureJob.capture_deduplicated, []
    monkeypatch.setattr(
        CaptureJob, "capture_deduplicated", lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)
    )
    return calls


def capture_last_block(model, **options):
    return sp.capture(model, TEXTS, sites="block1", **options)["block1"]


def test_loaded_model_retains_identity_after_checkpoint_is_overwritten(tiny_folder, tmp_path, capture_calls):
    directory = shutil.copytree(tiny_folder, tmp_path / "model")
    model = sp.load(directory)
    old = sp.capture(model, TEXTS[:2]).provenance["model"]
    newer = build_tiny_model("gpt2", "AutoModelForCausalLM", initializer_range=0.3)
    shutil.rmtree(directory)
    newer.save_pretrained(directory), make_tokenizer().save_pretrained(directory)
    np.testing.assert_allclose(capture_last_block(model), capture_last_block(tiny_folder, cache=False), atol=1e-5)
    np.testing.assert_allclose(
        capture_last_block(directory), capture_last_block(newer, tokenizer=make_tokenizer()), atol=1e-4
    )
    assert sp.capture(model, TEXTS).provenance["model"] == old != sp.capture(directory, TEXTS).provenance["model"]


def test_results_in_model_directory_do_not_change_identity(tiny_folder, tmp_path, capture_calls):
    directory = shutil.copytree(tiny_folder, tmp_path / "model")
    names = ("store", "acts.npz", "other")
    assert len({str(sp.capture(directory, TEXTS, out=directory / name).provenance["model"]) for name in names}) == 1


def _double_output(forward):
    return lambda *args, **kwargs: 2 * forward(*args, **kwargs)


EDITS = {
    "weight": lambda mlp, patch: mlp.c_fc.weight.data[:, 3].mul_(9),
    "setting": lambda mlp, patch: patch.setattr(mlp.act, "approximate", "none"),
    "module": lambda mlp, patch: patch.setattr(mlp, "act", nn.Tanh()),
    "hook": lambda mlp, patch: mlp.register_forward_hook(lambda module, args, out: -out),
    "forward": lambda mlp, patch: patch.setattr(mlp, "forward", _double_output(mlp.forward)),
    "class": lambda mlp, patch: patch.setattr(type(mlp), "forward", _double_output(type(mlp).forward)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_in_place_edit_invalidates_cache(tiny_folder, tmp_path, capture_calls, monkeypatch, edit):
    model = sp.load(tiny_folder)
    before = capture_last_block(model)
    capture_last_block(model, out=tmp_path / "store")
    with monkeypatch.context() as patch:
        EDITS[edit](model.body.module.transformer.h[0].mlp, patch)
        edited = capture_last_block(model, cache=False)
        assert not np.array_equal(edited, before)
        np.testing.assert_array_equal(capture_last_block(model), edited)
        np.testing.assert_array_equal(capture_last_block(model, out=tmp_path / "store"), edited)
    np.testing.assert_array_equal(capture_last_block(tiny_folder), before)


def test_monkeypatched_library_does_not_populate_cache(tiny_folder, capture_calls, monkeypatch):
    mlp_class = type(sp.load(tiny_folder).body.module.transformer.h[0].mlp)
    with monkeypatch.context() as patch:
        patch.setattr(mlp_class, "forward", _double_output(mlp_class.forward))
        capture_last_block(tiny_folder)
    np.testing.assert_array_equal(capture_last_block(tiny_folder), capture_last_block(tiny_folder, cache=False))


def test_tokenizer_edit_invalidates_cache(tiny_folder, capture_calls):
    model, chats = sp.load(tiny_folder), [[{"role": "assistant", "content": "a cat"}]]
    before = sp.capture(model, chats)["block1"]
    model.body.tokenizer.chat_template = "the dog " + model.body.tokenizer.chat_template
    assert not np.allclose(sp.capture(model, chats)["block1"], before)


def test_unchanged_model_reuses_capture(tiny_folder, tmp_path, capture_calls):
    model = sp.load(tiny_folder)
    capture_last_block(model), capture_last_block(model), capture_last_block(tiny_folder)
    assert len(capture_calls) == 1
    for _ in range(2):
        capture_last_block(build_tiny_model("llama"), tokenizer=make_tokenizer(), out=tmp_path / "store")
    assert len(capture_calls) == 2
    capture_last_block(build_tiny_model("llama"), tokenizer=make_tokenizer(), out=tmp_path / "store", cache=False)
    assert len(capture_calls) == 3


CUSTOM_MODEL_SOURCE = """
import torch, keys_helper

class Lengths(torch.nn.Module):
    def forward(self, texts):
        return torch.tensor([[keys_helper.value(text), 1.0] for text in texts])
"""


@pytest.mark.parametrize("out", [None, "store"])
def test_user_defined_model_is_never_cached(tmp_path, capture_calls, monkeypatch, out):
    (tmp_path / "keys_model.py").write_text(CUSTOM_MODEL_SOURCE)
    texts, out = ["a", "bb", "ccc"], out and tmp_path / out
    for formula, expected in [("len(text)", [1, 2, 3]), ("len(text) + 7 * (text == 'bb')", [1, 9, 3])]:
        (tmp_path / "keys_helper.py").write_text(f"def value(text): return {formula}")
        for name in ("keys_model", "keys_helper"):
            sys.modules.pop(name, None)
        activations = sp.capture(f"{tmp_path / 'keys_model.py'}:Lengths", texts, sites="output", out=out)
        assert activations["output"][:, 0].tolist() == expected
    assert not list_cache_entries()


def test_large_uncacheable_capture_is_deleted_when_unreferenced(tiny_folder, capture_calls, monkeypatch):
    monkeypatch.setattr("shapeprobe.runtime.capture._MAX_IN_MEMORY_BYTES", 0)
    model = sp.load(tiny_folder)
    model.body.module.register_forward_hook(lambda module, args, out: None)
    activations = sp.capture(model, TEXTS)
    assert len(list_cache_entries()) == 1 and torch.isfinite(activations.tensor("block0")).all()
    del activations
    gc.collect()
    assert not list_cache_entries()


def get_identity(model):
    return sp.load(model, tokenizer=make_tokenizer()).identity(load=True)


def test_changed_router_weights_invalidate_cache(tiny_folder, tmp_path, capture_calls):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Router, Transformer

    query, document = ([Transformer(tiny_folder), Pooling(32)] for _ in range(2))
    model = SentenceTransformer(modules=[Router.for_query_document(query, document)], device="cpu")
    for transformer in (query[0], document[0]):
        transformer.tokenizer.pad_token = "<pad>"
    for _ in range(2):
        next(document[0].parameters()).data.normal_()
        model.save(str(tmp_path / "router"), create_model_card=False)
        actual = sp.capture(tmp_path / "router", TEXTS[:2], sites="output")["output"]
        np.testing.assert_allclose(actual, model.encode(TEXTS[:2]), atol=1e-4)


def test_identity_includes_active_adapters():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build_tiny_model("llama"), config)
    identities = [get_identity(model)]
    with model.disable_adapter():
        identities.append(get_identity(model))
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        identities.append(get_identity(model))
    assert get_identity(model) == identities[0] and "adapters" not in identities[0]
    model.add_adapter("second", config)
    for name in ("default", "second"):
        model.set_adapter(name)
        identities.append(get_identity(model))
    assert len(set(map(str, identities))) == 5


def test_disk_offload_preserves_identity(tmp_path):
    from accelerate import disk_offload

    model = build_tiny_model("llama")
    expected = get_identity(model)
    assert get_identity(disk_offload(model, tmp_path, execution_device="cpu")) == expected
    assert all(weight.is_meta for weight in model.parameters())


@pytest.mark.parametrize("operation", [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul])
def test_tf32_changes_cache_key(tiny_folder, capture_calls, request, operation):
    capture_last_block(tiny_folder)
    request.addfinalizer(partial(setattr, operation, "fp32_precision", operation.fp32_precision))
    operation.fp32_precision = "tf32"
    capture_last_block(tiny_folder)
    assert len(capture_calls) == 2

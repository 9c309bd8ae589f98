"""A model gives the same values however it is wrapped, stored or named."""

import json
import logging
import shutil
from pathlib import PureWindowsPath

import pytest
import torch
from conftest import build_tiny_model, make_tokenizer
from torch import nn

import shapeprobe as sp
from shapeprobe.runtime.loading import checkpoint

TEXTS = ["a cat sat", "the dog ran on a log"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    build_tiny_model("llama", "AutoModelForCausalLM").save_pretrained(directory)
    make_tokenizer(pad_token="<pad>").save_pretrained(directory)
    return directory


def load_pretrained(directory, auto_class="AutoModelForCausalLM", **settings):
    import transformers

    return getattr(transformers, auto_class).from_pretrained(directory, **settings)


def add_lora(model, task="CAUSAL_LM"):
    import peft

    config = peft.LoraConfig(task_type=task, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def compute_reference_logits(model):
    with torch.no_grad():
        rows = [model(**make_tokenizer()(text, return_tensors="pt")).logits for text in TEXTS]
    return torch.cat([logits[:, -1] if logits.ndim == 3 else logits for logits in rows])


def capture_logits(model, **settings):
    return sp.capture(model, TEXTS, sites="logits", **settings).tensor("logits")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [nn.DataParallel, lambda model: torch.compile(model, backend="eager"), add_lora],
    ids=["parallel", "compiled", "lora"],
)
def test_wrapped_model_matches_inner_model(base, wrap):
    model = load_pretrained(base)
    wrapped = wrap(model)
    assert_close(capture_logits(wrapped), compute_reference_logits(model))
    assert sp.capture(wrapped, TEXTS, sites=["attn1.head3", "mlp1"]).provenance["pool"] == "last"


def test_custom_wrapper_of_causal_model_pools_last_token(base):
    model = nn.Sequential(load_pretrained(base))
    assert sp.capture(model, TEXTS, tokenizer=make_tokenizer()).provenance["pool"] == "last"


def test_hooks_run_in_compiled_submodule():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Tanh())).eval().requires_grad_(False), torch.randn(2, 3)
    model[0].compile(backend="eager")
    with torch.no_grad():
        model(x)
    assert_close(sp.capture(model, x, sites="0.1").tensor("0.1"), model(x))


def test_adapter_loads_on_base_and_cache_key_includes_both(base, tmp_path):
    shutil.copytree(base, tmp_path / "base")
    adapted = add_lora(load_pretrained(tmp_path / "base"))
    adapted.save_pretrained(tmp_path / "adapter")
    before = capture_logits(tmp_path / "adapter")
    assert_close(before, compute_reference_logits(adapted))
    assert not torch.allclose(before, capture_logits(base), atol=1e-2)
    build_tiny_model("llama", "AutoModelForCausalLM", initializer_range=0.1).save_pretrained(tmp_path / "base")
    assert not torch.allclose(before, capture_logits(tmp_path / "adapter"), atol=1e-2)


def test_classifier_adapter_loads_its_head(base, tmp_path):
    adapted = add_lora(load_pretrained(base, "AutoModelForSequenceClassification", num_labels=3), "SEQ_CLS")
    adapted.save_pretrained(tmp_path)
    assert_close(capture_logits(tmp_path), compute_reference_logits(adapted))
    assert sp.load(tmp_path).has_own_outputs


def test_unsupported_adapters_are_rejected(base, tmp_path):
    import peft

    prompted = peft.get_peft_model(
        load_pretrained(base), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(sp.InputError, match="adds tokens"):
        capture_logits(prompted)
    add_lora(load_pretrained(base)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    for change, cause in [
        ({"target_modules": ["q_proj", "o_proj", "v_proj"]}, "missing adapter keys"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"megatron_config": {"size": 1}}, "code to import"),
    ]:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(sp.InputError, match=cause):
            capture_logits(tmp_path)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The directory of ``lab/tiny`` in a temporary offline Hub cache."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "models--lab--tiny" / "refs").mkdir(parents=True)
    return tmp_path / "models--lab--tiny"


def test_module_gets_the_tokenizer_of_its_revision(repository):
    for index, revision in enumerate(["main", "step10"]):
        (repository / "refs" / revision).write_text(commit := "ab"[index] * 40)
        model = build_tiny_model("llama", "AutoModelForCausalLM", initializer_range=0.1 * (1 + index))
        tokenizer = make_tokenizer()
        tokenizer.chat_template = revision
        for part in (model, tokenizer):
            part.save_pretrained(repository / "snapshots" / commit)
    for revision in ("main", "step10"):
        model = load_pretrained("lab/tiny", revision=revision, dtype=torch.bfloat16)
        assert sp.load(model).body.tokenizer.chat_template == revision
    model.lm_head.weight.data.zero_()
    with pytest.raises(sp.InputError, match=r"no tokenizer .*differs between the cached revisions of lab/tiny"):
        capture_logits(model)


def test_hub_name_selects_revision_and_subfolder(repository):
    models = {}
    for number, (revision, subfolder) in enumerate([("main", ""), ("step10", ""), ("step10", "small")], 1):
        commit = ("a" if revision == "main" else "b") * 40
        (repository / "refs" / revision).write_text(commit)
        model = build_tiny_model("llama", "AutoModelForCausalLM", initializer_range=0.1 * number)
        model.save_pretrained(repository / "snapshots" / commit / subfolder)
        make_tokenizer().save_pretrained(repository / "snapshots" / commit)
        models[f"lab/tiny/{subfolder}".rstrip("/") + f"@{revision}".removesuffix("@main")] = model
    assert list(models) == ["lab/tiny", "lab/tiny@step10", "lab/tiny/small@step10"]
    for name, model in models.items():
        assert_close(capture_logits(name), compute_reference_logits(model))


def test_a_hub_name_keeps_its_slash_on_windows(monkeypatch):
    class WindowsPath(PureWindowsPath):
        def expanduser(self):
            return self

        def is_dir(self):
            return False

    monkeypatch.setattr(checkpoint, "Path", WindowsPath)
    assert checkpoint.Checkpoint.parse("org/name@refs/pr/1") == checkpoint.Checkpoint("org/name", "refs/pr/1")


def test_dtype_is_applied_and_changes_cache_key(base, run, tmp_path):
    full, half = (sp.capture(sp.load(base, dtype=dtype), TEXTS, sites="block1") for dtype in (None, "bfloat16"))
    assert (full.provenance["dtype"], half.provenance["dtype"]) == ("float32", "bfloat16")
    assert torch.equal(half.tensor("block1"), half.tensor("block1").bfloat16().float())
    (tmp_path / "d.csv").write_text("text\n" + "\n".join(TEXTS))
    run("capture", "--model", base, "--data", tmp_path / "d.csv", "--dtype", "float16", "--out", tmp_path / "acts")
    assert sp.Activations.open(tmp_path / "acts").provenance["dtype"] == "float16"
    with pytest.raises(sp.InputError, match="no dtype 'int8'"):
        sp.load(base, dtype="int8")
    with pytest.raises(sp.InputError, match="already loaded"):
        sp.load(nn.Linear(2, 2), dtype="float16")


def test_name_and_provenance_have_no_directory(base):
    model = sp.load(base)
    assert (model.name, model.location) == (base.name, str(base))
    assert model.load_tokenizer().pad_token == "<pad>" and not model.is_loaded
    assert str(base.parent) not in str(sp.capture(model, TEXTS).provenance)


def test_loading_prints_nothing(base, tmp_path, capfd, caplog, monkeypatch):
    """The checkpoint has a head that its declared class lacks, which transformers reports."""
    config_path = shutil.copytree(base, tmp_path / "model") / "config.json"
    config_path.write_text(config_path.read_text().replace("LlamaForCausalLM", "LlamaModel"))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    capfd.readouterr()
    sp.capture(tmp_path / "model", TEXTS)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")
    load_pretrained(tmp_path / "model", "AutoModel")
    assert "lm_head.weight" in caplog.text and "Loading weights" in capfd.readouterr().err


def test_tensor_parallel_model_is_rejected(request):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    request.addfinalizer(torch.distributed.destroy_process_group)
    model = parallelize_module(nn.Linear(4, 4), torch.distributed.init_device_mesh("cpu", (2,)), ColwiseParallel())
    with pytest.raises(sp.InputError, match=r"model is tensor-parallel .*weight is a DTensor"):
        sp.capture(model, torch.ones(2, 4))

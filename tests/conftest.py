import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

PUZZLE = Path(os.environ.get("SHAPEPROBE_DATA", Path(__file__).parents[2] / "shared" / "data")) / "puzzle"
WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "under",
    "mat",
    "log",
    "big",
    "small",
    "red",
    "blue",
    "is",
    "are",
    "user",
    "assistant",
]


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["SHAPEPROBE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def outside_data():
    if not PUZZLE.exists():
        pytest.skip("the public data sets are not here; docs/studies.md says where to get them")
    return PUZZLE.parent


def make_tokenizer(**settings):
    """Return a word-level tokenizer with BOS and EOS tokens and, by default, no pad token."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: i for i, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", **settings
    )
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }} </s>{% endfor %}"
    return tokenizer


def build_tiny_model(family, head="AutoModel", **settings):
    import transformers

    sizes = {
        "vocab_size": 24,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
    }
    sizes |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, "initializer_range": 0.2}
    if family not in ("t5", "bloom"):
        sizes["max_position_embeddings"] = 40
    extra = {
        "llama": {"num_key_value_heads": 2},
        "qwen2": {"num_key_value_heads": 2},
        "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6},
        "gemma": {"num_key_value_heads": 2, "head_dim": 8},
        "t5": {"d_kv": 8, "d_ff": 48},
        "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 4},
        "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
        "vit": {"image_size": 16, "patch_size": 8},
    }.get(family, {})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | extra | settings)
    return getattr(transformers, head).from_config(config).eval()


def generate_texts(count, seed=0, longest=9):
    """Return ``count`` random texts of mixed lengths, with shared prefixes."""
    rng = np.random.default_rng(seed)
    prefixes = ["the cat", "the dog sat on", "a"]
    return [" ".join([rng.choice(prefixes), *rng.choice(WORDS, rng.integers(0, longest - 3))]) for _ in range(count)]


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny-gpt2")
    build_tiny_model("gpt2", "AutoModelForCausalLM").save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return str(directory)


class RingNetwork(nn.Module):
    """Output 0 is the radius of inputs 0 and 1, and outputs 1 and 2 are their signs.

    Input 2 is a linear copy of the concept. It reaches the sites ``state`` and ``spare`` but no output.
    """

    def __init__(self):
        super().__init__()
        self.state, self.spare = nn.Identity(), nn.Identity()
        self.probe_sites = ["state", "spare"]

    def forward(self, x):
        self.spare(x[:, 2:])
        state = self.state(x)
        return 6 * torch.stack([state[:, :2].norm(dim=1) - 1.2, state[:, 0], state[:, 1]], 1)


def generate_ring_data(rows=2500, copy=True, seed=0):
    rng = np.random.default_rng(seed)
    outer, angle = rng.integers(2, size=rows), rng.uniform(0, 2 * np.pi, rows)
    x = 0.1 * rng.standard_normal((rows, 6))
    x[:, :2] += (0.5 + 1.5 * outer)[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    x[:, 2] += outer * copy
    return x.astype(np.float32), {"outer": outer, "east": (x[:, 0] > 0).astype(int), "north": (x[:, 1] > 0).astype(int)}


@pytest.fixture(scope="session")
def browser():
    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--enable-unsafe-swiftshader"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def run(capsys, monkeypatch):
    """Return a function that runs the CLI in-process and returns its exit status, stdout and stderr."""
    from shapeprobe.cli.app import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["shapeprobe", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return (exit_info.value.code or 0, *capsys.readouterr())

    return run

"""A row's activations are those of an unbatched forward pass, whatever the model and the batch."""

import numpy as np
import pytest
import torch
from conftest import build_tiny_model, generate_texts, make_tokenizer
from torch import nn

import shapeprobe as sp
from shapeprobe.runtime.capture_job import CaptureJob
from shapeprobe.runtime.inputs import ModelInputs

CAUSAL = ["gpt2", "llama", "qwen2", "gemma", "gemma2", "gpt_neox", "bloom", "gpt_neo", "opt"]
ENCODERS = ["bert", "roberta", "mpnet", "t5"]
POOLS = {"last": lambda h: h[-1], "mean": lambda h: h.mean(0), "first": lambda h: h[0]}


def compute_unbatched_states(model, tokenizer, text):
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    with torch.no_grad():
        states = model(torch.tensor([tokenizer(text)["input_ids"]]), output_hidden_states=True).hidden_states
    return [state[0] for state in states]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", CAUSAL + ENCODERS)
def test_parity_with_an_unbatched_pass(family):
    model, tokenizer = build_tiny_model(family), make_tokenizer(padding_side="left")
    texts = [*generate_texts(40), "the cat </s> sat"]
    expected = [compute_unbatched_states(model, tokenizer, text) for text in texts]
    for pool in ("last", "mean"):
        activations = sp.capture(model, texts, tokenizer=tokenizer, pool=pool)
        last = "final" if "final" in activations else "block1"
        for site, layer in (("block0", 1), (last, 2)):
            assert_close(activations[site], [POOLS[pool](states[layer]) for states in expected])
    assert ("final" in activations) == (family not in ("bert", "roberta", "mpnet"))
    tokens = sp.capture(model, texts, tokenizer=tokenizer, pool="tokens", sites="block0")
    assert_close(tokens["block0"], torch.cat([states[1] for states in expected]))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("gpt2", "tree"), ("llama", "tree"), ("gemma2", "padded"), ("bloom", "padded"), ("bert", "padded")],
)
def test_tree_layout_is_chosen_only_when_exact(family, layout):
    network = sp.load(build_tiny_model(family), tokenizer=make_tokenizer()).body
    assert CaptureJob.prepare(network, ModelInputs.from_values(generate_texts(40)), []).loader.layout == layout


def test_padding_sensitive_model_is_not_padded():
    model, tokenizer, texts = build_tiny_model("fnet"), make_tokenizer(), generate_texts(30)
    assert_close(
        sp.capture(model, texts, tokenizer=tokenizer, pool="first")["block0"],
        [compute_unbatched_states(model, tokenizer, t)[1][0] for t in texts],
    )


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "bloom"])
def test_attention_and_mlp_sum_to_block_update(family):
    activations = sp.capture(
        build_tiny_model(family),
        generate_texts(5),
        tokenizer=make_tokenizer(),
        sites=["block1-block0", "attn1", "mlp1", "attn1.head*"],
    )
    assert_close(activations["block1-block0"], activations["attn1"] + activations["mlp1"])
    assert [activations.width(f"attn1.head{head}") for head in range(4)] == [8] * 4


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_parity_on_real_models(name):
    import transformers

    try:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        f"The city of {city} is{negation} in {country}."
        for city in ("Lyon", "Osaka", "Porto Alegre")
        for negation in ("", " not")
        for country in ("France", "Japan", "Brazil", "Chad")
    ]
    activations = sp.capture(name, texts, cache=False)
    for row in (0, 23):
        states = compute_unbatched_states(model, tokenizer, texts[row])
        for site, state in (("embed", states[0]), ("block3", states[4]), ("final", states[-1])):
            assert np.linalg.norm(activations[site][row] - state[-1].numpy()) < 1e-4 * float(state[-1].norm())


def test_sentence_transformer_output_matches_encode():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = [*generate_texts(30), " Ünïcode, and CAPITALS! ", "word " * 400]
    assert_close(sp.capture(model, texts, sites="output", truncate="end")["output"], model.encode(texts))
    assert_close(
        sp.capture(model, model.tokenizer(texts[:3])["input_ids"], sites="output")["output"], model.encode(texts[:3])
    )
    model.prompts, model.default_prompt_name, model.truncate_dim = {"query": "query: "}, "query", 64
    assert_close(sp.capture(model, texts[:3], sites="output")["output"], model.encode(texts[:3]))


@pytest.mark.parametrize(("family", "limit"), [("gpt2", 40), ("roberta", 38)])
def test_overlong_text_raises_unless_truncate_is_set(family, limit):
    model, tokenizer = build_tiny_model(family), make_tokenizer()
    words = ["cat"] * 30 + ["dog"] * 30
    with pytest.raises(sp.InputError, match=f"row 1 has 61 tokens, but the model reads {limit}"):
        sp.capture(model, ["a", " ".join(words)], tokenizer=tokenizer)
    for end, retained_words in (("end", words[: limit - 1]), ("start", words[1 - limit :])):
        activations = sp.capture(model, [" ".join(words)], tokenizer=tokenizer, truncate=end, pool="mean")
        assert_close(
            activations["block0"][0], compute_unbatched_states(model, tokenizer, " ".join(retained_words))[1].mean(0)
        )


def test_at_accepts_word_span_or_position():
    model, tokenizer, text = build_tiny_model("bert"), make_tokenizer(), "a cat sat on a mat"
    states = compute_unbatched_states(model, tokenizer, text)[1]
    activations = sp.capture(model, [text] * 4, tokenizer=tokenizer, at=["SAT", (2, 9), "10:12", -1])
    assert_close(activations["block0"], [states[3], states[2:4].mean(0), states[4], states[-1]])
    with pytest.raises(sp.InputError, match="row 0 does not contain 'dog'"):
        sp.capture(model, [text], tokenizer=tokenizer, at="dog")


def test_protein_residues_are_read_with_a_tokenizer_without_offsets(tmp_path):
    from transformers import EsmTokenizer

    (tmp_path / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"ACDEGHKLMW", "<mask>"]))
    model, tokenizer, sequence = build_tiny_model("esm"), EsmTokenizer(tmp_path / "vocab.txt"), "MGDWHKAC"
    states = compute_unbatched_states(model, tokenizer, sequence)[1]
    assert_close(sp.capture(model, [sequence], tokenizer=tokenizer, pool="tokens")["block0"], states)
    activations = sp.capture(model, [sequence] * 2, tokenizer=tokenizer, at=[3, "WH"])
    assert_close(activations["block0"], [states[3], states[4:6].mean(0)])


def test_chat_has_single_bos_token():
    model, tokenizer = build_tiny_model("llama"), make_tokenizer()
    chat = [{"role": "user", "content": "user"}, {"role": "assistant", "content": "a cat"}]
    activations = sp.capture(model, [chat], tokenizer=tokenizer, pool="tokens")
    assert_close(
        activations["block0"], compute_unbatched_states(model, tokenizer, "user user </s> assistant a cat </s>")[1]
    )
    assert activations.tokens[:, 4].tolist() == [-1, -1, 0, -1, -1, 1, 1, -1]


def test_values_are_read_before_an_in_place_activation():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True)), torch.randn(5, 3)
    assert_close(sp.capture(model, x)["0"], model[0](x).detach())


class RepeatedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Linear(3, 3)

    def forward(self, x, **ignored):
        return self.step(self.step(x)) * self.step.in_features


def test_module_called_twice_yields_two_sites():
    model, x = RepeatedLayer(), torch.randn(5, 3)
    assert_close(sp.capture(model, x)["step#2"], model.step(model.step(x)).detach())
    with pytest.raises(sp.InputError, match="runs 2 times"):
        sp.capture(model, x, sites="step")


def test_axes_are_inferred_for_convolutions_and_sequence_first_layers():
    convolved, images = nn.Sequential(nn.Conv2d(1, 5, 3), nn.ReLU()), torch.randn(7, 1, 7, 9)
    assert_close(sp.capture(convolved, images)["1"], convolved(images).mean((2, 3)).detach())

    class SequenceFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, 4)

        def forward(self, x):
            return self.gru(x.transpose(0, 1))[0][-1]

    model, x = SequenceFirst(), torch.randn(2, 2, 3)
    assert_close(sp.capture(model, x, sites="gru", pool="last")["gru"], model(x).detach())


def test_batch_dependent_text_module_runs_unbatched():
    class BatchDependentModule(nn.Module):
        def forward(self, texts):
            longest = max(map(len, texts))
            return torch.tensor([[text.count("a") / longest] for text in texts])

    texts = generate_texts(30)
    assert_close(sp.capture(BatchDependentModule(), texts)["output"], [[text.count("a") / len(text)] for text in texts])


def test_module_flags_and_hooks_are_restored():
    model, x, calls = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 1)), torch.randn(30, 3), []
    model[0].bias.requires_grad_(False)
    model[2].eval()
    model[0].register_forward_hook(lambda *_: calls.append(1))

    def get_module_state():
        return [
            (
                m.training,
                len(m._forward_hooks),
                len(m._forward_pre_hooks),
                "forward" in vars(m),
                [(p.requires_grad, p.grad) for p in m.parameters()],
            )
            for m in model.modules()
        ]

    before = get_module_state()
    assert_close(sp.capture(model, x, sites="1")["1"], model[0](x).detach())
    with pytest.raises(ZeroDivisionError):
        sp.intervene(model, x, {"1": lambda values: 1 / 0})
    sp.align(model, x, np.arange(30) % 2, "1", output=0, rank=1)
    assert get_module_state() == before and len(calls) > 1


def test_half_precision_is_loaded_and_pooled_in_float32(tmp_path):
    build_tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert sp.capture(tmp_path, ["a cat"]).provenance["dtype"] == "float32"
    x = torch.full((2, 50, 4), 6000.0, dtype=torch.float16)
    model = nn.Sequential(nn.Linear(4, 4, bias=False)).half()
    nn.init.eye_(model[0].weight)
    assert_close(sp.capture(model, x, sites="0", pool="mean")["0"], np.full((2, 4), 6000))


def test_duplicates_run_once_and_forward_stops_after_last_site():
    model, batch_sizes = build_tiny_model("bert"), {0: [], 1: []}
    for index, block in enumerate(model.encoder.layer):
        block.register_forward_pre_hook(lambda _, args, index=index: batch_sizes[index].append(len(args[0])))
    sp.capture(model, ["a cat", "a dog"] * 10, tokenizer=make_tokenizer(), sites="block0")
    assert batch_sizes == {0: [2, 3, 2], 1: [2, 3]}  # the first two passes trace the sites


def test_out_of_memory_error_reduces_batch_size():
    class MemoryLimitedModule(nn.Module):
        def forward(self, x):
            if len(x) > 40:
                raise torch.OutOfMemoryError
            return 2 * x

    x = torch.randn(300, 2)
    assert_close(sp.capture(MemoryLimitedModule(), x)["output"], 2 * x)


def test_a_head_is_rebuilt_from_its_state_dict(tiny_folder, tmp_path):
    head = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(32, 32), nn.Tanh())), nn.Linear(32, 2))
    from safetensors.torch import save_file

    save_file(head.state_dict(), tmp_path / "head.safetensors")
    activations = sp.capture(tiny_folder, generate_texts(5), head=tmp_path / "head.safetensors", activation="tanh")
    assert list(activations) == ["input", "h0", "h1", "h2", "h3", "h4", "h5", "logits"]
    assert_close(activations["logits"], head(activations.tensor("input")).detach())
    with pytest.raises(sp.InputError, match=r"the head takes 5 inputs, but .* gives 32"):
        sp.capture(tiny_folder, ["a"], head=nn.Linear(5, 2).state_dict())
    with pytest.raises(sp.InputError, match="not the state dict of a plain MLP"):
        sp.capture(tiny_folder, ["a"], head=nn.Sequential(nn.Linear(32, 2), nn.LayerNorm(2)).state_dict())


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_loading_files_never_executes_pickled_code(tiny_folder, tmp_path):
    payload = FileCreatingPickle(str(tmp_path / "marker"))
    torch.save({"weight": payload}, tmp_path / "head.pt")
    np.savez(tmp_path / "acts.npz", site=np.array([payload], object))
    for attempt in (
        lambda: sp.capture(tiny_folder, ["a"], head=tmp_path / "head.pt"),
        lambda: sp.Activations.open(tmp_path / "acts.npz"),
    ):
        with pytest.raises(sp.InputError):
            attempt()
    assert not (tmp_path / "marker").exists()


def test_open_accepts_third_party_activation_caches():
    hidden, mask = torch.randn(3, 4, 5), torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 1, 0]])
    cache = {
        "resid": hidden,
        "block": (hidden, None),
        "attn.hook_pattern": torch.randn(3, 4, 4, 4),
        "hook_z": torch.randn(3, 4, 2, 3),
    }
    activations = sp.Activations.open(cache, pool="last", mask=mask)
    assert {site: activations.width(site) for site in activations} == {"resid": 5, "block": 5, "hook_z": 6}
    assert_close(activations["block"], hidden[[0, 1, 2], [3, 3, 2]])
    assert sp.Activations.open(cache, mask=mask).tokens[:, :2].tolist()[3:7] == [[0, 3], [1, 0], [1, 1], [2, 0]]

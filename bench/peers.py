"""The other tools' side of the benchmarks. Runs in their own environment and prints one line of JSON."""

import json
import sys
import time
import warnings
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE = 32


def time_capture(name, path):
    from lmprobe.extraction import ActivationExtractor
    from nnsight import LanguageModel
    from transformer_lens.model_bridge import TransformerBridge

    texts = json.loads(Path(path).read_text())
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base_model = AutoModel.from_pretrained(name, dtype=torch.float32)
    traced = LanguageModel(name, dispatch=True, dtype=torch.float32)
    bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    extractor = ActivationExtractor(name, device="cpu", layers="all", batch_size=BATCH_SIZE, dtype=torch.float32)

    def run_transformers(batch):
        tokens = tokenizer(batch, padding=True, return_tensors="pt")
        last = tokens["attention_mask"].sum(1) - 1
        return [
            state[range(len(batch)), last] for state in base_model(**tokens, output_hidden_states=True).hidden_states
        ]

    def run_nnsight(batch):
        blocks = traced.transformer.h if "gpt2" in name else traced.model.layers
        with traced.trace(batch) as tracer:
            saved = list().save()  # noqa: C408
            for block in blocks:
                saved.append(block.output[:, -1])
            tracer.stop()
        return saved

    jobs = {
        "transformers": (run_transformers, texts),
        "transformers, sorted by length": (
            run_transformers,
            sorted(texts, key=lambda text: len(tokenizer(text)["input_ids"])),
        ),
        "nnsight": (run_nnsight, texts),
        "TransformerLens": (
            lambda batch: bridge.run_with_cache(batch, names_filter=lambda hook: hook.endswith("resid_post")),
            texts,
        ),
        "lmprobe": (lambda batch: extractor.extract_batch(batch, extractor.layer_indices), texts),
    }
    times = {}
    with torch.no_grad():
        for peer, (job, ordered) in jobs.items():
            job(ordered[:2])
            started = time.perf_counter()
            for start in range(0, len(ordered), BATCH_SIZE):
                job(ordered[start : start + BATCH_SIZE])
            times[peer] = time.perf_counter() - started
    return times


def _fit_until_accurate(goal, fit, score, budgets):
    """Return the time of the smallest of ``budgets`` whose fit reaches ``goal``, or else of the largest."""

    def time_fit(budget):
        started = time.perf_counter()
        return fit(budget), time.perf_counter() - started

    for budget in budgets:
        fitted, seconds = time_fit(budget)
        with torch.no_grad():
            if (accuracy := score(fitted)) >= goal:
                break
    # A quick fit gets the best of three, as shapeprobe's does.
    if seconds < 1:
        seconds = min(seconds, *(time_fit(budget)[1] for _ in range(2)))
    return {"seconds": seconds, "accuracy": accuracy, "epochs": budget}


def time_alignment_search(path):
    """Time both tools on the same pairs, site and rank, with TransformerLens's default learning rate and batch."""
    import pyvene
    from transformer_lens.tools.analysis import interchange

    task = torch.load(path)
    (base, source, targets), (test_base, test_source, test_targets) = task["train"], task["test"]
    lens, hook, lens_logits, module, component, module_logits = (
        _build_head_models if "head" in task else _load_gpt2_models
    )(task)
    last = base.shape[1] - 1 if base.dtype == torch.long else None
    get_positions = lambda rows: None if last is None else torch.full((len(rows),), last)  # noqa: E731

    def fit_lens(epochs):
        options = {
            "base_positions": get_positions(base),
            "source_positions": get_positions(base),
            "batch_size": task["batch"],
        }
        return interchange.fit_das(
            lens, hook, base, source, targets, lens_logits, rank=task["rank"], epochs=epochs, **options
        )

    def score_lens(result):
        acts = interchange.collect_activations(
            lens, hook, test_source, lens_logits, positions=get_positions(test_source)
        )
        swap = interchange.SubspaceInterchange(result.subspace)
        logits = interchange.run_with_intervention(
            lens, hook, swap, test_base, acts, lens_logits, positions=get_positions(test_base)
        )
        return float((logits.argmax(1) == test_targets).float().mean())

    def run_intervention(model, bases, sources):
        wrap = (lambda ids: {"input": ids}) if last is None else (lambda ids: {"input_ids": ids})
        locations = None if last is None else {"sources->base": last}
        return module_logits(model(wrap(bases), [wrap(sources)], locations)[1])

    def fit_pyvene(epochs):
        rotation = pyvene.LowRankRotatedSpaceIntervention(embed_dim=task["width"], low_rank_dimension=task["rank"])
        model = pyvene.IntervenableModel(
            pyvene.IntervenableConfig({"component": component, "intervention": rotation}), module
        )
        model.disable_model_gradients()
        optimiser = torch.optim.Adam(rotation.parameters(), 1e-2)
        for _ in range(epochs):
            for rows in torch.randperm(len(base)).split(task["batch"]):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(
                    run_intervention(model, base[rows], source[rows]), targets[rows]
                ).backward()
                optimiser.step()
        return model

    def score_pyvene(model):
        return float((run_intervention(model, test_base, test_source).argmax(1) == test_targets).float().mean())

    torch.manual_seed(0)
    return {
        "TransformerLens": _fit_until_accurate(task["goal"], fit_lens, score_lens, task["budgets"]),
        "pyvene": _fit_until_accurate(task["goal"], fit_pyvene, score_pyvene, task["budgets"]),
    }


def _build_head_models(task):
    from transformer_lens import HookedRootModule
    from transformer_lens.hook_points import HookPoint

    def build_layers():
        sizes = [(384, 64), (64, 64), (64, 64), (64, 64), (64, 8)]
        stack = torch.nn.Sequential(
            *[part for size in sizes for part in (torch.nn.Linear(*size), torch.nn.ReLU())][:-1]
        )
        stack.load_state_dict({name.removeprefix("layers."): value for name, value in task["head"].items()})
        return stack.eval()

    class HookedHead(HookedRootModule):
        def __init__(self):
            super().__init__()
            self.stack, self.h2 = build_layers(), HookPoint()
            self.setup()

        def forward(self, x):
            return self.stack[6:](self.h2(self.stack[:6](x)))

    class SplitHead(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.early, self.late, self.config = build_layers()[:6], build_layers()[6:], None

        def forward(self, input):
            return self.late(self.early(input))

    def to_binary_logits(outputs):
        return torch.nn.functional.pad(outputs[:, task["column"], None], (1, 0))

    hooked = HookedHead().eval()
    return hooked, "h2", lambda x: to_binary_logits(hooked(x)), SplitHead().eval(), "early.output", to_binary_logits


def _load_gpt2_models(task):
    from transformer_lens.model_bridge import TransformerBridge

    bridge, layer, verbs = (
        TransformerBridge.boot_transformers(task["name"], device="cpu").eval(),
        task["layer"],
        task["verbs"],
    )
    module = AutoModelForCausalLM.from_pretrained(task["name"]).eval()
    return (
        bridge,
        f"blocks.{layer}.hook_out",
        lambda ids: bridge(ids)[:, -1, verbs],
        module,
        f"transformer.h[{layer}].output",
        lambda output: output.logits[:, -1, verbs],
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({"capture": time_capture, "das": time_alignment_search}[sys.argv[1]](*sys.argv[2:])))

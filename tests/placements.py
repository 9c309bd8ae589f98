"""One call of every public function, and the device configurations and PyTorch modes that each must support.

To add a function, add an entry to ``CALLS``. It receives a ``CallContext``, and returns numbers, tensors or strings
that are compared with a CPU reference run. ``test_placements.py`` runs a subset of the grid, and
``bench/placements.py`` runs all of it.
"""

import math
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from conftest import RingNetwork, build_tiny_model, generate_ring_data, generate_texts, make_tokenizer
from fake_devices import simulate_devices
from torch import nn

import shapeprobe as sp
from shapeprobe.studies.planted import plant

TEXTS = list(dict.fromkeys(generate_texts(260)))
CAT = [text.startswith("the cat") for text in TEXTS]
VERBS = {0: "is", 1: "are"}
X, LABELS = generate_ring_data(700, copy=False)


@contextmanager
def _set_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@dataclass(frozen=True)
class DeviceSetting:
    context: object = nullcontext
    #: The devices of the user's models and tensors. With two, the model's layers are split between them.
    user_devices: tuple[str, ...] = ("cpu",)
    #: The ``device`` argument of each call.
    device: str | None = None


SETTINGS = {
    "one GPU": DeviceSetting(simulate_devices, ("cuda:0",)),
    "two GPUs": DeviceSetting(lambda: simulate_devices("cuda", 2), ("cuda:0", "cuda:1")),
    "second GPU": DeviceSetting(lambda: simulate_devices("cuda", 2), ("cuda:1",), "cuda:1"),
    "model left on the CPU": DeviceSetting(simulate_devices),
    "analysis on the CPU": DeviceSetting(simulate_devices, ("cuda:0",), "cpu"),
    "Apple GPU": DeviceSetting(lambda: simulate_devices("mps"), ("mps",), "mps"),
    "inference mode": DeviceSetting(torch.inference_mode),
    "no gradients": DeviceSetting(torch.no_grad),
    "float64 by default": DeviceSetting(lambda: _set_default_dtype(torch.float64)),
}


class CallContext:
    """The models, tensors and output directory of one call. Models are created before ``setting`` is entered."""

    def __init__(self, setting: DeviceSetting, directory: Path):
        self.setting, self.device, self.directory = setting, setting.device, directory
        self._llama, self._ring = build_tiny_model("llama", "AutoModelForCausalLM"), RingNetwork()
        self._head = nn.Sequential(nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 1))
        self._ring.register_buffer("anchor", torch.zeros(1))

    def to_tensor(self, values):
        return torch.as_tensor(values).to(self.setting.user_devices[-1])

    def sample_noise(self, *shape):
        return self.to_tensor(np.random.default_rng(0).standard_normal(shape, np.float32))

    @cached_property
    def llama(self):
        first, last = self.setting.user_devices[0], self.setting.user_devices[-1]
        if first == last:
            return self._llama.to(first)
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        # Emulate a device_map: each submodule moves its inputs to its device, and outputs return to the input device.
        body = self._llama.model
        for part in (body.embed_tokens, body.rotary_emb, *body.layers, body.norm, self._llama.lm_head):
            device = last if part in (body.layers[1], body.norm, self._llama.lm_head) else first
            add_hook_to_module(part.to(device), AlignDevicesHook(torch.device(device)))
        return add_hook_to_module(self._llama, AlignDevicesHook(io_same_device=True))

    @property
    def model(self):
        return sp.load(self.llama, tokenizer=make_tokenizer(), device=self.device)

    @property
    def model_with_head(self):
        """The model with a head that remains on the CPU."""
        return sp.load(self.llama, head=self._head, tokenizer=make_tokenizer(), device=self.device)

    @property
    def ring(self):
        return self._ring.to(self.setting.user_devices[0])

    @cached_property
    def vectors(self):
        return sp.WordVectors([f"w{number}" for number in range(40)], self.sample_noise(40, 5))

    @property
    def table(self):
        return pd.DataFrame(X).add_prefix("x").assign(outer=LABELS["outer"], east=LABELS["east"])


def _summarize_findings(findings):
    """Return the results that are stable across devices. Rounding can change a nonlinear fit's accuracy by a row."""
    return [
        (finding.shape, finding.linear_accuracy, bool(finding.causal and finding.causal["used"]))
        for finding in findings
    ]


def _call_reader_methods(context, reader, x):
    reader.save(context.directory / "reader.safetensors")
    loaded, x = sp.load_reader(context.directory / "reader.safetensors"), context.to_tensor(x[:8])
    to = reader.form.classes[0] if reader.form.classes else 0.5
    return [[r.predict(r.write(x, to)), r.predict(x), r.erase(x).shape, len(r.score(x))] for r in (reader, loaded)]


def _call_explain(context, shape):
    planted = plant(shape, rows=900, width=6, seed=0)
    finding = sp.explain(
        {"site": context.to_tensor(planted.activations)}, planted.labels, concepts="concept", device=context.device
    )[0]
    return finding.shape, _call_reader_methods(context, finding.reader, planted.activations)


def _call_discover(context):
    result = sp.discover(
        {"state": context.to_tensor(X)}, LABELS, model=context.ring, inputs=context.to_tensor(X), device=context.device
    )
    radius = result.find(result.structures[0].variables[0])
    return radius.match.column, radius.effect.output, result.columns(X[:8])[radius.name].tolist()


def _call_audit(context, model, labels, **settings):
    findings = sp.audit(model, labels, device=context.device, **settings)
    findings.save(context.directory / "audit")
    return _summarize_findings(findings)


def _explain_geometries(context):
    count = np.arange(600.0)
    labels = {"count": count, "sixth": [f"c{k}" for k in count % 6], "a": X[:600, 0], "b": X[:600, 1], "c": X[:600, 2]}
    x = np.c_[count / 200, np.cos(count * np.pi / 3), np.sin(count * np.pi / 3), X[:600, :2] + X[:600, 2:3]]
    findings = sp.explain(
        {"s": context.to_tensor(x.astype("f"))}, labels, concepts=["count", "a", "b", "c"], device=context.device
    )
    rest = sp.explain({"s": context.to_tensor(x.astype("f"))}, labels, concepts="sixth", device=context.device)
    findings.save(context.directory / "findings")
    rows, loaded = (
        context.to_tensor(x[:4].astype("f")),
        sp.load_reader(context.directory / "findings", concept="count").geometry,
    )
    moved = [g.predict(g.write(rows, to)) for g, to in ((loaded, 90), (rest[0].geometry, "c2.0"))]
    return findings[0].geometry.kind, rest[0].geometry.kind, moved


def _call_track(context):
    settings = {"inputs": context.to_tensor(X), "sites": "state", "concepts": "east", "device": context.device}
    return [
        cell.shape
        for cell in sp.track([context.ring, context.ring], LABELS, out=context.directory / "track", **settings).cells
    ]


def _fit_probe(context, probe_class, y):
    return probe_class(device=context.device).fit(context.to_tensor(X), context.to_tensor(y)).score(X, y)


def _fit_sequence_probe(context):
    sequences, y = [context.to_tensor(X[row : row + 2 + row % 3]) for row in range(80)], LABELS["east"][:80]
    return sp.SequenceProbe().fit(sequences, y).decision_function(sequences[:4])


def _call_monitor(context):
    model, data = context.model, {"text": TEXTS, "cat": CAT}
    sp.monitor(model, data, "cat", sites="block1", pooling="mean").save(context.directory / "monitor")
    monitor = sp.load_monitor(context.directory / "monitor")
    with monitor.watch(model, stop=True) as watch:
        context.llama.generate(torch.tensor([[0, 4, 6]]).to(context.setting.user_devices[0]), max_new_tokens=2)
    return monitor.score(model, TEXTS[:3])["score"], watch.scores


def _compute_shape_loss(context):
    with torch.inference_mode(False), torch.enable_grad():
        state = context.sample_noise(700, 4).requires_grad_()
        loss = sp.ShapeLoss(sp.shapes.Shell(2))(state, LABELS["outer"], {"east": LABELS["east"]})
        return loss, torch.autograd.grad(loss, state)


def _apply_family_edit(context):
    axes = sp.FamilyAxes.fit(context.sample_noise(4, 32), [[0], [1], [0], [1]], context.sample_noise(1, 32))
    return sp.intervene(context.model, TEXTS[:2], {"block1": axes.edit([0, 0], [True, False], method="negate")})


def _call_align_pairs(context):
    sides = ([f"the {noun} {text}" for text in TEXTS[:20]] for noun in ("cat", "dog"))
    pairs = sp.MinimalPairs.of(*sides, answers=("is", "are"))
    return sp.align_pairs(context.model, pairs, sites="block*", slots=list(pairs.slots)[:1], steps=2).scores()


def _call_geometry_methods(context):
    hours = np.arange(700) % 24
    angle = 2 * np.pi * hours / 24
    x = context.to_tensor(
        np.stack([np.cos(angle), np.sin(angle), hours / 24], 1).astype(np.float32)
    ) + 0.02 * context.sample_noise(700, 3)
    result = sp.explain({"s": x}, {"hour": hours}, device=context.device)[0].geometry
    return result.kind, result.predict(result.write(x[:4], 6)), result.project(x[:4])


def _call_direction(context):
    result, x = sp.direction(context.sample_noise(5, 3) + 1, context.sample_noise(5, 3)), context.sample_noise(4, 3)
    return result.reflect(x), result.write(x), result.erase(x)


def _call_export(context):
    sp.export_directions({"block1": context.sample_noise(32)}, context.directory / "vector.gguf")
    return (context.directory / "vector.gguf").read_bytes().hex()


def _call_steer(context, direction, **settings):
    return sp.steer(context.model, TEXTS[:2], "block1", direction, doses=[1], max_new_tokens=2, **settings).table[
        "text"
    ]


def _call_sculpt(context, **settings):
    sp.sculpt(
        None,
        context.table,
        concept="outer",
        out=context.directory / "model",
        steps=8,
        width=8,
        device=context.device,
        **settings,
    )
    return sp.capture(context.directory / "model", X[:4], sites="logits", device=context.device)["logits"].shape


def _explain_confounded(context):
    label = LABELS["east"] ^ (np.arange(len(X)) % 8 == 0)
    labels = {"label": label, "east": LABELS["east"], "text": [f"row {row} of {row % 8}" for row in range(len(X))]}
    finding = sp.explain({"s": context.to_tensor(X)}, labels, concepts="label", device=context.device)[0]
    return [
        finding.confounded_by,
        finding.evidence.confounds.refit.beats_baseline,
        round(finding.evidence.bag_of_words, 1),
    ]


CALLS = {
    "discover": _call_discover,
    "Activations": lambda context: sp.Activations.open(
        {"s": context.sample_noise(3, 4, 5)}, pool="mean", mask=context.sample_noise(3, 4) < 9
    )["s"],
    "Geometry": _call_geometry_methods,
    "LinearProbe": lambda context: _fit_probe(context, sp.LinearProbe, LABELS["east"]),
    "MLPProbe": lambda context: _fit_probe(context, sp.MLPProbe, LABELS["outer"]),
    "MeanDifferenceProbe": lambda context: _fit_probe(context, sp.MeanDifferenceProbe, LABELS["east"]),
    "RidgeProbe": lambda context: _fit_probe(context, sp.RidgeProbe, X[:, 0]),
    "SequenceProbe": _fit_sequence_probe,
    "monitor": _call_monitor,
    "ShapeLoss": _compute_shape_loss,
    "WordVectors": lambda context: (context.vectors.whitened()["w1"], sp.WordVectors.load(context.model)["cat"]),
    "align": lambda context: sp.align(context.model, TEXTS, CAT, "block1", output=VERBS, rank=1).scores["full_patch"],
    "FamilyAxes": _apply_family_edit,
    "align_pairs": _call_align_pairs,
    "attribute": lambda context: sp.attribute(context.model, ["a cat"], ["a dog"], output=VERBS, confirm=1).to_frame(),
    "analogy": lambda context: sp.analogy(context.vectors, "w0", "w1", "w2")["answer"],
    "audit": lambda context: _call_audit(
        context, context.ring, LABELS, inputs=context.to_tensor(X), sites="state", concepts="outer", controls=True
    ),
    "audit: language model": lambda context: _call_audit(
        context,
        context.model,
        {"text": TEXTS, "cat": CAT},
        sites="block1",
        pool="mean",
        outputs={"cat": VERBS},
        controls=True,
    ),
    "audit: head": lambda context: _call_audit(
        context,
        context.model_with_head,
        {"text": TEXTS, "cat": CAT},
        sites=["block1", "1"],
        pool="mean",
        outputs={"cat": 0},
    ),
    "capture": lambda context: [
        *sp.capture(context.model, TEXTS).values(),
        sp.capture(context.model_with_head, TEXTS, sites="2")["2"],
    ],
    "capture: tokens": lambda context: sp.capture(
        context.model, {"input_ids": context.to_tensor([[4, 5, 6]])}, pool="tokens", out=context.directory / "acts"
    )["final"],
    "check_direction": lambda context: vars(
        sp.check_direction(context.sample_noise(6, 3) + 1, -context.sample_noise(6, 3), metric=torch.eye(3))
    ),
    "compare": lambda context: sp.compare(
        *[sp.explain({"s": context.to_tensor(X)}, LABELS, concepts="east", device=context.device)] * 2
    )["accuracy_a"],
    "direction": _call_direction,
    "entanglement": lambda context: sp.entanglement(context.sample_noise(3), torch.ones(3), metric=torch.eye(3)),
    "eraser": lambda context: [
        sp.eraser(context.to_tensor(X), LABELS["east"], method=method, device=context.device)(context.to_tensor(X[:4]))
        for method in ("leace", "project")
    ],
    "eraser: shape": lambda context: (
        sp.eraser(context.to_tensor(X), LABELS["outer"], device=context.device)(context.to_tensor(X[:4])).shape
    ),
    "explain": lambda context: _call_explain(context, "linear"),
    **{
        f"explain: {shape}": lambda context, shape=shape: _call_explain(context, shape)
        for shape in ("ring", "xor-named", "band", "arcs-6", "triangle", "cycle", "dial")
    },
    "explain: geometry": _explain_geometries,
    "explain: confounded": _explain_confounded,
    "track": _call_track,
    "explain: kinds of label": lambda context: _summarize_findings(
        sp.explain(
            {"s": X},
            {"number": X[:, 0], "quadrant": LABELS["east"] + 2 * LABELS["north"]},
            controls=True,
            device=context.device,
        )
    ),
    "explain: erased, in part": lambda context: _summarize_findings(
        sp.explain({"s": X}, LABELS, concepts="outer", erase_linear=True, units=[0, 1], device=context.device)
    ),
    "explain: streamed": lambda context: _summarize_findings(
        sp.explain({"s": X}, LABELS, concepts="east", memory=1e-5, device=context.device)
    ),
    "export_directions": _call_export,
    "generate_responses": lambda context: sp.generate_responses(
        context.model,
        TEXTS[:3],
        num_responses=2,
        max_new_tokens=3,
        edits={"block1": torch.ones(32)},
        out=context.directory / "r.jsonl",
    )["response"],
    "intervene": lambda context: (
        sp.intervene(context.model, TEXTS, {"block0": torch.ones(32), "block1-block0": torch.tanh}),
        sp.intervene(context.model_with_head, TEXTS, {"block1": context.sample_noise(len(TEXTS), 32)}),
    ),
    "list_sites": lambda context: sp.list_sites(context.model_with_head)["site"],
    "make_puzzle": lambda context: sp.make_puzzle(
        context.directory / "puzzle", model=None, data=context.table, steps=8, device=context.device
    )["concept"],
    "patch": lambda context: sp.patch(
        context.model, TEXTS[:4], TEXTS[4:8], "block1", subspace=context.sample_noise(32, 2)
    ),
    "patch_sweep": lambda context: sp.patch_sweep(context.model, ["a cat"], ["a dog"], output=VERBS).to_frame(),
    "scan": lambda context: sp.scan(
        {"s": context.to_tensor(X)}, LABELS, controls=True, device=context.device
    ).to_frame()["linear_accuracy"],
    "score_analogies": lambda context: sp.score_analogies(context.vectors, {"all": [["w0", "w1", "w2", "w3"]]})[
        "accuracy_excluding_inputs"
    ],
    "sculpt": lambda context: _call_sculpt(context, shape="shell"),
    "sculpt: update": lambda context: _call_sculpt(context, shape="angular", place="update"),
    "slice_transfer": lambda context: sp.slice_transfer(
        {"s": context.to_tensor(X)}, LABELS, "north", concepts="east", device=context.device
    )[0]["transfer"],
    "steer": lambda context: [
        _call_steer(context, torch.ones(32)),
        _call_steer(context, sp.direction(context.sample_noise(2, 32), -context.sample_noise(2, 32)), to="1"),
        len(_call_steer(context, context.sample_noise(32), temperature=1)),
    ],
}
#: Public names that contain no tensors, or that ``CALLS`` exercises indirectly.
COVERED = {
    "EvaluatedMonitor",
    "Monitor",
    "Watch",
    "load_monitor",
    "DataKeywords",
    "Figure",
    "Finding",
    "Findings",
    "InputError",
    "Model",
    "Options",
    "Policy",
    "Reader",
    "Scan",
}
COVERED |= {"Discovery", "Structure", "Variable", "MinimalPairs", "Superposition", "Timeline"}
COVERED |= {"SearchKeywords", "Section", "Study", "load", "load_reader", "read_table", "shapes"}
COVERED |= {"label_responses", "Transcript", "parse_transcript"}


def _flatten_result(value):
    """Flatten the nested ``value`` into a list of numbers and strings."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
        return np.asarray(value).ravel().tolist()
    if isinstance(value, dict | list | tuple):
        return [
            leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in _flatten_result(part)
        ]
    return [value]


def results_match(actual, expected):
    def values_match(actual_value, expected_value):
        return (
            math.isclose(actual_value, expected_value, rel_tol=1e-3, abs_tol=1e-4)
            if isinstance(expected_value, float)
            else actual_value == expected_value
        )

    return len(actual) == len(expected) and all(map(values_match, actual, expected))


def run_call(name, setting, directory):
    """Return the flattened result of ``CALLS[name]``. With ``setting.device``, assert that no other GPU is used."""
    directory.mkdir(parents=True)
    context = CallContext(setting, directory)
    with setting.context() as placement:
        result = _flatten_result(CALLS[name](context))
    if setting.device:
        assert {device.index for device in placement.used} <= {torch.device(setting.user_devices[0]).index or 0}
    return result

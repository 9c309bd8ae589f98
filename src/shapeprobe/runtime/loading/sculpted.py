"""The network that ``sculpt`` trains, and its directory format: ``sculpted.json`` and ``head.safetensors``."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from platformdirs import user_state_path
from torch import Tensor, nn

from shapeprobe.core.errors import InputError, first_line
from shapeprobe.core.files import existing, write_text
from shapeprobe.core.files.commit import recover_commit
from shapeprobe.core.files.local_paths import strip_directories
from shapeprobe.data.store.tensors import read_tensors, write_tensors
from shapeprobe.runtime.inputs import Pool

FORMAT_VERSION = 1
CONFIG_FILENAME, WEIGHTS_FILENAME = "sculpted.json", "head.safetensors"


class Intake(nn.Module):
    """The input layer: a fixed linear map of the inputs, and ``free`` values in [0, 1) hashed from them.

    A shape has coordinates that the concept does not determine, such as a ring's angle. Hashing makes them uniform and
    independent of every label. The first is also one-hot encoded into ``SECTORS`` bins, so that the network can map it
    discontinuously between arcs without crossing the other class.
    """

    SECTORS = 24

    mean: Tensor
    matrix: Tensor
    hashing: Tensor

    def __init__(self, inputs: int, features: int, free: int) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, features + free + 1 + self.SECTORS
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("matrix", torch.zeros(inputs, features))
        self.register_buffer("hashing", torch.zeros(inputs, free))

    def project_inputs(self, x: Tensor) -> Tensor:
        return (x - self.mean) @ self.matrix

    def compute_noise_features(self, uniform: Tensor) -> Tensor:
        """Map the first value of ``uniform`` to a point on a circle, and each other value to a normal variable."""
        angle = 2 * math.pi * uniform[..., :1]
        return torch.cat(
            [1.4 * angle.cos(), 1.4 * angle.sin(), torch.special.ndtri(uniform[..., 1:].clamp(1e-4, 1 - 1e-4))], -1
        )

    def concatenate_features(self, linear: Tensor, uniform: Tensor) -> Tensor:
        sector = torch.arange(self.SECTORS, device=uniform.device) == (uniform[..., :1] * self.SECTORS).floor()
        return torch.cat([linear, self.compute_noise_features(uniform), 3 * sector.to(linear.dtype)], -1)

    def forward(self, x: Tensor) -> Tensor:
        return self.concatenate_features(self.project_inputs(x), ((x.detach() - self.mean) @ self.hashing) % 1)


class SculptedHead(nn.Module):
    """An MLP with states ``h0``, ``h1``, … and ``logits``.

    States are pre-activation values, so that each can represent a zero-mean code. The activation is
    concatenated ReLU, ``[relu(h), relu(−h)]``, so that none of the code is lost.

    With ``reserved`` units the last state is the one before plus an update. The outputs ``columns`` read
    only the update's reserved units (by squared radius, if ``radial``), and no other output sees them.
    """

    def __init__(
        self,
        inputs: int,
        features: int,
        free: int,
        outputs: int,
        width: int,
        layers: int,
        reserved: int = 0,
        columns: Sequence[int] = (),
        radial: bool = False,
    ) -> None:
        super().__init__()
        self.settings = {
            "inputs": inputs,
            "features": features,
            "free": free,
            "outputs": outputs,
            "width": width,
            "layers": layers,
            "reserved": reserved,
            "columns": list(columns),
            "radial": radial,
        }
        self.layers, self.reserved, self.columns, self.radial = layers, reserved, list(columns), radial
        self.intake = Intake(inputs, features, free)
        for index in range(layers):
            self.add_module(f"linear{index}", nn.Linear(2 * width if index else self.intake.out_features, width))
            self.add_module(f"h{index}", nn.Identity())
        if reserved:
            self.reader = nn.Linear(1, len(columns)) if radial else _build_mlp(reserved, width, len(columns))
        self.unembed = nn.Linear(2 * (width - reserved), outputs)
        self.logits = nn.Identity()
        update = [f"h{layers - 1}-h{layers - 2}"] if reserved else []
        self.probe_sites = ["input", *(f"h{index}" for index in range(layers)), *update, "logits"]

    def compute_states(
        self, features: Tensor, onward: Callable[[int, Tensor], Tensor] = lambda layer, state: state
    ) -> tuple[list[Tensor], Tensor]:
        """Return every hidden state and the logits. ``onward(layer, state)`` transforms the next layer's input."""
        states: list[Tensor] = []
        layer_input = features
        for index in range(self.layers):
            x = self.get_submodule(f"linear{index}")(layer_input)
            states.append(
                self.get_submodule(f"h{index}")(states[-1] + x if self.reserved and index == self.layers - 1 else x)
            )
            is_last = index == self.layers - 1
            layer_input = _apply_crelu(onward(index, states[-1])[..., self.reserved * is_last :])
        logits = self.unembed(layer_input)
        if self.reserved:
            code = (states[-1] - states[-2])[..., : self.reserved]
            concept_logits = self.reader(code.square().sum(-1, keepdim=True) if self.radial else code)
            logits = logits.index_copy(-1, torch.tensor(self.columns, device=logits.device), concept_logits)
        return states, self.logits(logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_states(self.intake(x))[1]


def _apply_crelu(x: Tensor) -> Tensor:
    return torch.cat([x, -x], -1).relu_()


def _build_mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class InputSpec(TypedDict, total=False):
    """How the encoder was pooled, or which columns the model reads."""

    pool: Pool | None
    columns: list[str] | None


class SculptedConfig(TypedDict):
    """The fields of ``sculpted.json`` that describe the head's encoder, inputs and outputs."""

    encoder: str | None
    #: Present where the encoder is a local directory, of which ``encoder`` has only the last component.
    encoder_key: NotRequired[str]
    encoder_is_code: bool
    expects: InputSpec
    outputs: list[str]


def is_sculpted(directory: Path) -> bool:
    recover_commit(directory.expanduser())
    return (directory.expanduser() / CONFIG_FILENAME).is_file()


def save_sculpted(directory: Path, head: SculptedHead, config: dict[str, Any]) -> None:
    """Write ``head`` and ``config`` to ``directory``, a staging directory that the caller commits atomically."""
    if encoder := config["encoder"]:
        config = config | {"encoder": strip_directories(encoder)}
        if config["encoder"] != encoder and not config["encoder_is_code"]:
            config["encoder_key"] = hashlib.sha256(os.fsencode(encoder)).hexdigest()[:32]
            (record := _get_encoder_record(config["encoder_key"])).parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(os.fsencode(encoder))
    write_tensors(directory / WEIGHTS_FILENAME, head.state_dict())
    write_text(
        directory / CONFIG_FILENAME, json.dumps({"version": FORMAT_VERSION, "head": head.settings} | config, indent=1)
    )


def _locate_encoder(config: SculptedConfig) -> SculptedConfig:
    """Resolve a local encoder's path from ``encoder_key``. On another machine, the user must supply the encoder."""
    if "encoder_key" not in config:
        return config
    if not (record := _get_encoder_record(config["encoder_key"])).is_file():
        return config | {"encoder_is_code": True}
    return config | {"encoder": os.fsdecode(record.read_bytes())}


def _get_encoder_record(key: str) -> Path:
    """Return the user-state file that stores a local encoder's path, so that a shared model does not contain it."""
    return user_state_path("shapeprobe") / "encoders" / Path(str(key)).name


def load_sculpted(directory: Path) -> tuple[SculptedHead, SculptedConfig]:
    directory = directory.expanduser()
    weights = read_tensors(existing(directory / WEIGHTS_FILENAME))
    try:
        config = json.loads((directory / CONFIG_FILENAME).read_bytes())
        if config["version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {config['version']}; upgrade shapeprobe to read it")
        with torch.device("meta"):
            head = SculptedHead(**config["head"])
        head.load_state_dict(weights, assign=True)
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot load the sculpted model {directory}: {first_line(error)}") from error
    return head.eval(), _locate_encoder(config)

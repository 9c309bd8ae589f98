"""Published geometries in real networks. Each ``load_`` function returns activations by site and a label table."""

import colorsys
import json
import math
import os
from functools import wraps
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import DATA, GPT2, MINILM, ROOT

import shapeprobe as sp
from shapeprobe.studies.calendar import build_sentences

CACHE = Path(os.environ.get("SHAPEPROBE_CASES", ROOT / "out" / "geometry-cases"))
LAYERS = ["block1", "block4", "block7", "block10"]
IMAGE_SIZE = 96


def cache_on_disk(case):
    """Decorate ``case`` to save its activations and labels on the first call, and load them afterwards."""

    @wraps(case)
    def load():
        name = case.__name__.removeprefix("load_")
        arrays, table = CACHE / f"{name}.npz", CACHE / f"{name}.json"
        if not table.exists():
            sites, labels = case()
            CACHE.mkdir(parents=True, exist_ok=True)
            np.savez(arrays, **{site: np.asarray(sites[site], np.float32) for site in sites})
            labels.to_json(table)
        return dict(np.load(arrays)), pd.read_json(table, convert_dates=False, dtype=False)

    return load


def _load_gpt2():
    from transformers import AutoModel, AutoTokenizer

    return AutoModel.from_pretrained(GPT2).requires_grad_(False), AutoTokenizer.from_pretrained(GPT2)


def _capture_tokens(values, name, prompt):
    model, tokenizer = _load_gpt2()
    ids = [tokenizer.encode(f" {value}") for value in values]
    values, ids = zip(
        *((value, token_ids[0]) for value, token_ids in zip(values, ids, strict=True) if len(token_ids) == 1),
        strict=True,
    )
    block_activations = sp.capture(GPT2, [f"{prompt} {value}" for value in values], sites=LAYERS, pool="last")
    return {"embed": model.wte.weight[list(ids)], **block_activations}, pd.DataFrame({name: values})


@cache_on_disk
def load_numbers():
    return _capture_tokens(range(361), "number", "The number is")


@cache_on_disk
def load_years():
    return _capture_tokens(range(1900, 2021), "year", "In the year")


@cache_on_disk
def load_positions():
    return {"embed": _load_gpt2()[0].wpe.weight}, pd.DataFrame({"position": range(1024)})


@cache_on_disk
def load_decades():
    templates = [
        "It happened in",
        "She was born in",
        "The firm was founded in",
        "He left town in",
        "The film came out in",
    ]
    rows = [(f"{template} {year}", f"{year // 10}0s", year) for template in templates for year in range(1950, 2020)]
    table = pd.DataFrame(rows, columns=["text", "decade", "year"])
    return sp.capture(GPT2, table["text"], sites="block*", pool="last"), table[["decade", "year"]]


def _capture_calendar(cycle):
    table = build_sentences(cycle)
    return sp.capture(GPT2, table["text"], sites="block*", pool="last"), table[[cycle, "prompt"]]


@cache_on_disk
def load_weekdays():
    return _capture_calendar("weekday")


@cache_on_disk
def load_months():
    return _capture_calendar("month")


@torch.inference_mode()
def _capture_resnet(images):
    from transformers import AutoModel

    model = AutoModel.from_pretrained("microsoft/resnet-50")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    pooled = [
        [state.mean((2, 3)) for state in model((batch - mean) / std, output_hidden_states=True).hidden_states[1:]]
        for batch in images.split(32)
    ]
    return {f"stage{index}": torch.cat(parts) for index, parts in enumerate(zip(*pooled, strict=True))}


def _make_pixel_grid():
    return torch.meshgrid(*[torch.linspace(-1, 1, IMAGE_SIZE)] * 2, indexing="ij")


@cache_on_disk
def load_hue():
    """Return ResNet activations for discs of random size, position, saturation and brightness on grey."""
    generator, (y, x), images = np.random.default_rng(0), _make_pixel_grid(), []
    hues = generator.uniform(0, 360, 480)
    for angle in hues:
        colour = torch.tensor(colorsys.hsv_to_rgb(angle / 360, *generator.uniform(0.6, 1, 2))).float()
        disc = torch.hypot(y - generator.uniform(-0.2, 0.2), x - generator.uniform(-0.2, 0.2))
        images.append(torch.where(disc < generator.uniform(0.5, 0.8), colour[:, None, None], 0.5))
    return _capture_resnet(torch.stack(images)), pd.DataFrame({"hue": hues})


@cache_on_disk
def load_gratings():
    """Return ResNet activations for sine gratings of random frequency and phase."""
    generator, (y, x), images = np.random.default_rng(0), _make_pixel_grid(), []
    angles = generator.uniform(0, 360, 480)
    for angle in np.radians(angles):
        projection = x * math.cos(angle) + y * math.sin(angle)
        images.append(0.5 + 0.4 * torch.sin(projection * generator.uniform(15, 25) + generator.uniform(0, 2 * math.pi)))
    return _capture_resnet(torch.stack(images)[:, None].expand(-1, 3, -1, -1)), pd.DataFrame({"angle": angles})


@cache_on_disk
@torch.inference_mode()
def load_pitch():
    """Return Whisper encoder activations for half-second tones, without padding."""
    from transformers import AutoFeatureExtractor, AutoModel

    name, generator = "openai/whisper-tiny", np.random.default_rng(0)
    hertz, seconds = generator.uniform(110, 880, 400), np.arange(8000) / 16000
    tones = [
        generator.uniform(0.1, 0.5) * np.sin(2 * np.pi * f * seconds) + generator.normal(0, 0.01, 8000) for f in hertz
    ]
    features = AutoFeatureExtractor.from_pretrained(name)(
        tones, sampling_rate=16000, max_length=8000, return_tensors="pt"
    )
    encoder = AutoModel.from_pretrained(name).encoder
    state = torch.nn.functional.gelu(encoder.conv2(torch.nn.functional.gelu(encoder.conv1(features.input_features)))).mT
    state, sites = state + encoder.embed_positions.weight[: state.shape[1]], {}
    for index, layer in enumerate(encoder.layers):
        state = layer(state, None)
        sites[f"block{index}"] = state.mean(1)
    return sites, pd.DataFrame({"pitch": hertz})


@cache_on_disk
def load_beliefs():
    """Return the states of a GRU trained on the three-state Mess3 process, and the exact belief states."""
    torch.manual_seed(0)
    transition, emission = torch.full((3, 3), 0.05) + 0.85 * torch.eye(3), torch.full((3, 3), 0.2) + 0.4 * torch.eye(3)

    def sample_sequences(count, length):
        belief, symbols, beliefs = torch.full((count, 3), 1 / 3), [], []
        for _ in range(length):
            belief = belief @ transition
            symbols.append(torch.multinomial(belief @ emission, 1)[:, 0])
            belief = torch.nn.functional.normalize(belief * emission[symbols[-1]], p=1)
            beliefs.append(belief)
        return torch.stack(symbols, 1), torch.stack(beliefs, 1)

    gru, head = torch.nn.GRU(3, 32, batch_first=True), torch.nn.Linear(32, 3)
    optimiser = torch.optim.Adam([*gru.parameters(), *head.parameters()], 0.01)
    for _ in range(500):
        symbols, _ = sample_sequences(128, 17)
        logits = head(gru(torch.eye(3)[symbols[:, :-1]])[0])
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), symbols[:, 1:].flatten()).backward()
        optimiser.step()
    symbols, beliefs = sample_sequences(2000, 12)
    states = gru(torch.eye(3)[symbols])[0][:, -1].detach()
    return {"state": states}, pd.DataFrame(beliefs[:, -1].numpy(), columns=["p0", "p1", "p2"])


@cache_on_disk
def load_living_things():
    rows = [
        (word.lower(), kingdom, kind)
        for kingdom in ("animal", "plant")
        for kind, words in json.loads((DATA / "hierarchy" / f"{kingdom}s.json").read_text()).items()
        for word in words
    ]
    table = pd.DataFrame(rows, columns=["text", "kingdom", "kind"]).drop_duplicates("text", ignore_index=True)
    return sp.capture(MINILM, table["text"], sites=["block*", "output"]), table[["kingdom", "kind"]]


@cache_on_disk
def load_background():
    """Return activations of generated sentences, in which geometries are planted."""
    from shapeprobe.data.generated import feature_sentences

    table = feature_sentences(1500)
    return sp.capture("distilbert/distilgpt2", table["text"], sites="block2", pool="mean"), table.drop(columns="text")

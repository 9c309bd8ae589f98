"""Every command and public function on a small input and on one ten times as large.

    python bench/commands.py [NAME]...

The networks are small and generated, so that the times are shapeprobe's own. Every run starts with an empty cache.
"""

import inspect
import os
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import run_python, time_call
from networks import WIDTH, build_network, build_other_network
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import shapeprobe as sp
from shapeprobe.cli.app import app
from shapeprobe.data.generated import feature_sentences
from shapeprobe.studies.planted import plant

ROWS = (4000, 40_000)
# Training costs the same at each step, however many rows there are.
STEPS = 100
# A faster job is repeated, since imports may dominate its first run.
MAX_REPEATED_SECONDS = 3


def save_language_model(texts, directory):
    """Save a two-block GPT-2 with random weights, and a word-level tokenizer for ``texts``."""
    words = Tokenizer(models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.train_from_iterator([*texts, "is are"], trainers.WordLevelTrainer(special_tokens=["<unk>"]))
    PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>").save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"vocab_size": words.get_vocab_size(), "n_embd": WIDTH, "n_layer": 2, "n_head": 4}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).save_pretrained(directory)


def build_array_jobs(rows, directory):
    """Return the function calls and the command arguments for ``rows`` rows of activations."""
    case = plant("triangle", width=WIDTH, rows=rows, seed=rows, condition=10)
    x, model = torch.from_numpy(case.activations), build_network()
    with torch.no_grad():
        model[2].bias -= model(x).median()
        labels = case.labels | {"own": (model(x)[:, 0] > 0).numpy()}
    y, table, activations = labels["concept"], pd.DataFrame(labels), {"site": x}
    numbers = pd.DataFrame(case.activations).add_prefix("x").join(table.drop(columns="concept"))
    np.savez(directory / "acts.npz", site=case.activations)
    table.to_csv(directory / "labels.csv", index=False)
    numbers.to_csv(data := directory / "data.csv", index=False)
    findings = sp.explain(activations, labels)
    findings.save(out := directory / "out")
    reader, class_rows = findings[0].reader, (x[: rows // 20], x[-(rows // 20) :])
    functions = {
        "read_table": lambda: sp.read_table(data),
        "capture": lambda: sp.capture(model, x),
        "LinearProbe": lambda: sp.LinearProbe().fit(x, y),
        "RidgeProbe": lambda: sp.RidgeProbe().fit(x, y),
        "MLPProbe": lambda: sp.MLPProbe().fit(x, y),
        "MeanDifferenceProbe": lambda: sp.MeanDifferenceProbe().fit(x, y),
        "SequenceProbe": lambda: sp.SequenceProbe().fit(list(x.split(10)), y[::10]),
        "scan": lambda: sp.scan(activations, labels),
        "explain": lambda: sp.explain(activations, labels),
        "discover": lambda: sp.discover(activations, labels),
        "slice_transfer": lambda: sp.slice_transfer(activations, labels, "bystander"),
        "audit": lambda: sp.audit(model, labels, inputs=x, concepts="own"),
        "track": lambda: sp.track(
            {"early": build_other_network(), "late": model}, labels, inputs=x, concepts="own", sites="1"
        ),
        "Findings.save": lambda: findings.save(out),
        "compare": lambda: sp.compare(out, findings),
        "load_reader": lambda: sp.load_reader(out, concept="concept"),
        "Reader.score": lambda: reader.score(x),
        "Reader.write": lambda: reader.write(x),
        "intervene": lambda: sp.intervene(model, x, {"input": reader.write}),
        "patch": lambda: sp.patch(model, x, x.flip(0), "1"),
        "align": lambda: sp.align(model, x, labels["own"], "1", output=0),
        "FamilyAxes": lambda: sp.FamilyAxes.fit(x, (x[:, :8] > x[:, :8].mean(0)).long(), torch.eye(8, WIDTH)),
        "eraser": lambda: sp.eraser(x, labels["own"]),
        "direction": lambda: sp.direction(*class_rows),
        "check_direction": lambda: sp.check_direction(*class_rows),
        "entanglement": lambda: sp.entanglement(x[:, 0], x[:, 1]),
        "export_directions": lambda: sp.export_directions({"block1": x[:, 0]}, directory / "direction.gguf"),
        "ShapeLoss": lambda: sp.ShapeLoss(sp.shapes.Shell(2))(x.clone().requires_grad_(), y).backward(),
        "sculpt": lambda: sp.sculpt(None, numbers, concept="own", shape="shell", out=directory / "ring", steps=STEPS),
        "make_puzzle": lambda: sp.make_puzzle(directory / "puzzle", model=None, data=numbers, steps=STEPS),
    }
    file_arguments, model_arguments = (
        [directory / "acts.npz", "--labels", directory / "labels.csv"],
        ["--model=networks:build_network", "--data", data],
    )
    commands = {
        "sites": model_arguments,
        "capture": [*model_arguments, "--out", directory / "store"],
        "scan": file_arguments,
        "explain": file_arguments,
        "discover": file_arguments,
        "audit": [*model_arguments, "--concept=own", "--out", directory / "audit"],
        "track": [
            *model_arguments,
            "--model=networks:build_other_network",
            "--concept=own",
            "--site=1",
            "--out",
            directory / "track",
        ],
        "score": [out, directory / "acts.npz", "--concept=concept"],
        "compare": [out, out],
        "sculpt": ["--data", data, "--concept=own", "--shape=shell", f"--steps={STEPS}", "--out", directory / "shell"],
        "puzzle": ["--model=none", "--data", data, "--seed=0", "--out", directory / "secret"],
        "cache": [],
    }
    return functions, commands


def build_text_jobs(rows, directory):
    """Return the jobs on text, with one text per ten ``rows``, and one prompt or pair per hundred."""
    table, name = feature_sentences(rows // 10)[["text", "animal"]], directory / "gpt2"
    save_language_model(table["text"], name)
    model, texts, prompts = sp.load(name), table["text"], table["text"][: rows // 100].tolist()
    table.to_csv(data := directory / "texts.csv", index=False)
    table[: len(prompts)].to_csv(directory / "prompts.csv", index=False)
    reader = sp.explain(sp.capture(model, texts, sites="block0", pool="mean"), table)[0].reader
    reader.save(directory / "reader.safetensors")
    monitor = sp.monitor(model, table, "animal")
    monitor.save(directory / "monitor")
    pairs = sp.MinimalPairs.of(
        *([f"{verb} {text}" for text in prompts] for verb in ("is", "are")), answers=("is", "are")
    )
    functions = {
        "load": lambda: sp.load(name).body.module,
        "list_sites": lambda: sp.list_sites(model, texts),
        "capture, texts": lambda: sp.capture(model, texts),
        "monitor": lambda: sp.monitor(model, table, "animal"),
        "load_monitor": lambda: sp.load_monitor(directory / "monitor"),
        "Monitor.score": lambda: monitor.score(model, texts),
        "Monitor.token_scores": lambda: monitor.token_scores(model, texts),
        "steer": lambda: sp.steer(model, prompts, "block0", reader, doses=[0, 2], max_new_tokens=8),
        "patch_sweep": lambda: sp.patch_sweep(model, pairs),
        "attribute": lambda: sp.attribute(model, pairs),
        "align_pairs": lambda: sp.align_pairs(model, pairs),
    }
    steering = ["--reader", directory / "reader.safetensors", "--dose=0", "--dose=2", "--max-new-tokens=8"]
    commands = {
        "monitor": ["--model", name, "--data", data, "--concept=animal", "--out", directory / "fitted"],
        "steer": ["--model", name, "--data", directory / "prompts.csv", *steering],
    }
    return functions, commands


def build_word_jobs(rows, directory):
    """Return the analogy jobs, with ``rows`` words and 500 questions."""
    rng, words = np.random.default_rng(0), [f"w{index}" for index in range(rows)]
    table = rng.standard_normal((rows, WIDTH), np.float32)
    pd.DataFrame(table, index=words).round(4).to_csv(path := directory / "vectors.txt", sep=" ", header=False)
    vectors, questions = sp.WordVectors(words, table), directory / "questions.txt"
    questions.write_text("\n".join([": all", *map(" ".join, rng.choice(words, (500, 4)))]))
    functions = {
        "analogy": lambda: sp.analogy(vectors, *words[:3]),
        "score_analogies": lambda: sp.score_analogies(vectors, questions),
    }
    return functions, {"analogy": ["--model", path, "--questions", questions]}


def iterate_jobs(rows, directory):
    """Yield each job's name, its callable, and whether it runs in a subprocess."""
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    for group in (build_array_jobs, build_text_jobs, build_word_jobs):
        functions, commands = group(rows, directory)
        yield from ((name, job, False) for name, job in functions.items())
        for name, arguments in commands.items():
            yield f"shapeprobe {name}", partial(run_python, "-m", "shapeprobe", name, *arguments, PYTHONPATH=path), True


def time_uncached(job, directory):
    os.environ["SHAPEPROBE_CACHE"] = tempfile.mkdtemp(dir=directory)
    return time_call(job)[0]


def main(names):
    times, failed = {rows: {} for rows in ROWS}, set()
    for rows in ROWS:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["SHAPEPROBE_CACHE"] = tempfile.mkdtemp(dir=directory)
            for name, job, is_process in iterate_jobs(rows, Path(directory)):
                if names and name not in names:
                    continue
                try:
                    seconds = time_uncached(job, directory)
                    should_repeat = not is_process and seconds < MAX_REPEATED_SECONDS
                    times[rows][name] = min(seconds, time_uncached(job, directory)) if should_repeat else seconds
                except Exception:  # One failure should not lose the table.
                    traceback.print_exc()
                    failed.add(name)
    table, (small, large) = pd.DataFrame(times), ROWS
    print(f"Seconds, at width {WIDTH}")
    print(table.assign(ratio=table[large] / table[small]).sort_values(large, ascending=False).round(2).to_string())
    public = [name for name in sp.__all__ if inspect.isfunction(getattr(sp, name))]
    public += [f"shapeprobe {command.name}" for command in [*app.registered_commands, *app.registered_groups]]
    print("Not timed:", ", ".join(name for name in public if name not in table.index))
    if failed:
        sys.exit(f"Failed: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main(sys.argv[1:])

"""Compare direction-finding methods by their causal effect on the model's answer, with a control task."""

import hashlib
import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import TypedDict

import shapeprobe as sp
from shapeprobe import Section, Study
from shapeprobe.studies.causalgym.tasks import TEST_PAIRS, TRAIN_PAIRS, TemplateTask, read_tasks
from shapeprobe.toolkit import bars, heat_map, progress, unfinished, unfinished_path, unknown

CHECKPOINT = "causalgym.json"
_METHOD_LABELS = {
    "das": "Alignment search",
    "probe": "Probe",
    "mean": "Difference of means",
    "random": "Random direction",
    "full": "Full patch",
}


class TaskScores(TypedDict):
    """One task's scores per method, on its own answers and on arbitrary words, and DAS ``effects[site][slot]``."""

    scores: dict[str, float]
    arbitrary: dict[str, float]
    selectivity: dict[str, float]
    accuracy: float
    sites: list[str]
    slots: list[str]
    effects: list[list[float]]


def run_study(
    data: Path,
    model: "str | sp.Model",
    tasks: Sequence[str] = (),
    seed: int = 0,
    device: str | None = None,
    directory: Path | None = None,
) -> Study:
    """Run ``tasks``, saving each result in ``directory`` so that repeating an interrupted call resumes it."""
    available = read_tasks(data)
    if unknown_names := [name for name in tasks if name not in available]:
        raise unknown("task", unknown_names[0], available)
    loaded_model, names = sp.load(model, device=device), list(dict.fromkeys(tasks or available))
    checkpoint = directory and unfinished_path(directory, CHECKPOINT)
    cache: dict[str, TaskScores] = json.loads(checkpoint.read_text()) if checkpoint and checkpoint.exists() else {}
    setting, results = (loaded_model.identity(load=True), seed, version("shapeprobe")), {}
    with progress("Running tasks", len(names), show=True) as advance:
        for name in names:
            key = hashlib.sha256(repr((available[name], setting)).encode()).hexdigest()
            if key not in cache:
                cache[key] = _score_task(loaded_model, available[name], seed)
                if directory:
                    with unfinished(directory, CHECKPOINT) as temporary_path:
                        temporary_path.write_text(json.dumps(cache))
            results[name] = cache[key]
            advance(1)
    return _build_report(loaded_model.name, results)


def _score_task(model: "sp.Model", task: TemplateTask, seed: int) -> TaskScores:
    pairs = task.sample_pairs(getattr(model.body.tokenizer, "bos_token", None) or "", seed)
    alignment = sp.align_pairs(model, pairs, test=range(TRAIN_PAIRS, TRAIN_PAIRS + TEST_PAIRS), seed=seed)
    cells = alignment.table[alignment.table["method"] == "das"]
    return TaskScores(
        scores=alignment.scores(),
        arbitrary=alignment.scores("arbitrary"),
        selectivity=alignment.scores("selectivity"),
        accuracy=alignment.accuracy,
        sites=list(cells["site"].unique()),
        slots=list(pairs.slots),
        effects=cells["effect"].to_numpy().reshape(-1, len(pairs.slots)).tolist(),
    )


def _build_report(model: str, results: dict[str, TaskScores]) -> Study:
    scores, arbitrary, selectivity = (
        {method: fmean(task[kind][method] for task in results.values()) for method in _METHOD_LABELS}
        for kind in ("scores", "arbitrary", "selectivity")
    )
    task_count = f"{len(results)} task{'s' * (len(results) > 1)}"
    text = [
        f"Over {task_count} on {model}, the alignment search scores {scores['das']:.2f}, the probe"
        f" {scores['probe']:.2f} and the difference of means {scores['mean']:.2f}. With two arbitrary words as the"
        f" answers, the search still scores {arbitrary['das']:.2f}.",
        "A score is the mean change in log odds toward the other sentence's answer, after swapping one direction at"
        " the last token of a slot: the best slot at each layer, averaged over layers. Selectivity is the same for"
        " the effect less that on the arbitrary words, so it exceeds the score where those move the other way.",
    ]
    methods = [
        [label, scores[method], arbitrary[method], selectivity[method]] for method, label in _METHOD_LABELS.items()
    ]
    rows = [
        [name, task["accuracy"], *(task["scores"][method] for method in _METHOD_LABELS), task["arbitrary"]["das"]]
        for name, task in results.items()
    ]
    series = {_METHOD_LABELS[m]: [task["scores"][m] for task in results.values()] for m in ("das", "probe", "mean")}
    max_effect = max(abs(effect) for task in results.values() for row in task["effects"] for effect in row)
    caption = "The change in log odds from swapping the direction that the alignment search finds, on all test pairs."
    bar_caption = "Each method's direction at the best slot, averaged over layers, on all test pairs."
    heat_maps = [
        heat_map(
            name,
            task["effects"],
            task["sites"],
            task["slots"],
            (-max_effect, max_effect),
            ("slot", "site"),
            caption=caption,
        )
        for name, task in results.items()
    ]
    sections = [
        Section("Methods", text, [["Method", "Score", "On arbitrary words", "Selectivity"], *methods]),
        Section(
            "Tasks",
            ["Where the model's own accuracy is near 0.5, it does not do the task, and a score shows no use of it."],
            [["Task", "Model's accuracy", *_METHOD_LABELS.values(), "Search on arbitrary words"], *rows],
            [bars("Scores by task", list(results), series, ("", "change in log odds"), bar_caption)],
        ),
        Section("Where the search moves the answer", figures=heat_maps),
    ]
    tasks = {
        name: task["scores"] | {key: task[key] for key in ("accuracy", "arbitrary", "selectivity")}
        for name, task in results.items()
    }
    summary = {"model": model, "tasks": tasks, "scores": scores, "arbitrary": arbitrary, "selectivity": selectivity}
    return Study("CausalGym", summary, sections)

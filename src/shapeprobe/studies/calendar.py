"""Test whether weekdays and months lie on circles in a language model, given only their names as labels."""

import calendar
import re
from collections.abc import Sequence
from itertools import groupby, product
from typing import Any

import numpy as np
import pandas as pd

import shapeprobe as sp
from shapeprobe import Section, Study

CYCLES = {"weekday": list(calendar.day_name), "month": list(calendar.month_name)[1:]}
_PREFIXES = ["", "Well, ", "As I recall, ", "She said that ", "According to the report, ", "In the end "]
_TEMPLATES = [
    "it happened {}",
    "we will meet {}",
    "the shop opens {}",
    "he was born {}",
    "the work must be done {}",
    "they left town {}",
    "the concert is {}",
]


def build_sentences(cycle: str) -> pd.DataFrame:
    rows = []
    for prompt_index, (prefix, template) in enumerate(product(_PREFIXES, _TEMPLATES)):
        for name in CYCLES[cycle]:
            text = prefix + template.format(f"{'on' if cycle == 'weekday' else 'in'} {name}")
            rows.append({"text": text[0].upper() + text[1:], cycle: name, "prompt": prompt_index})
    return pd.DataFrame(rows)


def is_calendar_order(order: list[str], names: list[str]) -> bool:
    """Return whether the cycle ``order`` equals ``names`` up to rotation and reflection."""
    steps = np.diff([names.index(name) for name in [*order, order[0]]]) % len(names)
    return len(set(steps)) == 1 and steps[0] in (1, len(names) - 1)


def _format_cycle(order: list[str], names: list[str]) -> str:
    """Format the cycle ``order``, starting at ``names[0]`` and continuing toward its earlier neighbour."""
    start = order.index(names[0])
    rest = order[start + 1 :] + order[:start]
    return ", ".join([names[0], *min(rest, rest[::-1], key=lambda direction: names.index(direction[0]))])


def _build_table(findings: Sequence[sp.Finding], names: list[str]) -> list[list[str]]:
    """Return a table with one row per run of consecutive layers that have the same shape and order."""

    def format_range(scores: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{extremum(scores):.3f}" for extremum in (min, max)))

    rows = [["sites", "shape", "score", "linear", "order"]]
    for (shape, order), run_of_layers in groupby(findings, lambda f: (f.shape, f.details.order)):
        group = list(run_of_layers)
        sites = " to ".join(dict.fromkeys([group[0].site, group[-1].site]))
        scores = format_range([f.accuracy for f in group]), format_range([f.linear_accuracy for f in group])
        rows.append([sites, shape, *scores, _format_cycle(order, names) if order else ""])
    return rows


def list_common_words(model: sp.Model, count: int) -> list[str]:
    """Return the first ``count`` whole words of the vocabulary, which BPE orders approximately by frequency."""
    tokenizer = model.body.tokenizer
    pieces = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    return [piece[1:] for piece in pieces if re.fullmatch(r" [A-Za-z][a-z]{2,}", piece)][:count]


def _search_unlabelled_words(
    model: sp.Model, count: int, site: str, seed: int, device: str | None
) -> tuple[Section, dict[str, Any]]:
    """Run ``discover`` on one row per word. Calendar names are used only afterwards, to identify structures."""
    words = list_common_words(model, count)
    if len(words) < count / 2:
        return Section("Among unlabelled words", [f"This vocabulary has only {len(words)} whole words to search."]), {}
    texts = [f"It was {word}" for word in words]
    acts = sp.capture(model, texts, sites=site, pool="last", show_progress=True)
    discovery = sp.discover(acts, {"text": texts}, text="text", seed=seed, device=device, show_progress=True)
    summary = {"site": site, "words": len(words), "structures": len(discovery.structures)}
    text = []
    figures = discovery.figures()
    selected_figures = []
    for cycle, names in CYCLES.items():
        orders = ([words[member.rows[0]] for member in structure.members] for structure in discovery.structures)
        matches = (
            (k, order) for k, order in enumerate(orders) if set(order) <= set(names) and len(order) > len(names) / 2
        )
        if (match := next(matches, None)) is None:
            summary[cycle] = None
            text.append(f"Among {len(words):,} unlabelled words at {site}, the {cycle}s are not found.")
            continue
        structure = discovery.structures[match[0]]
        is_correct = is_calendar_order(match[1], [n for n in names if n in match[1]])
        summary[cycle] = {
            "rank": match[0] + 1,
            "kind": structure.kind,
            "order": match[1],
            "is_calendar_order": is_correct,
        }
        text.append(
            f"Among {len(words):,} unlabelled words at {site}, {len(match[1])} {cycle}s are structure {match[0] + 1} of"
            f" {len(discovery.structures)}: a {structure.kind}, {'' if is_correct else 'not '}in calendar order."
        )
        selected_figures.append(figures[structure.name])
    table: list[list[Any]] = [
        ["place", "structure"],
        *([k, each.sentence] for k, each in enumerate(discovery.structures[:20], 1)),
    ]
    return Section("Among unlabelled words", text, table, selected_figures), summary


def run_study(model: str, seed: int = 0, device: str | None = None, words: int = 6000) -> Study:
    loaded_model = sp.load(model, device=device)
    summary, sections, introduction, records = dict[str, Any](), [], [], []
    for cycle, names in CYCLES.items():
        table = build_sentences(cycle)
        acts = sp.capture(loaded_model, table["text"], sites="block*", pool="last", show_progress=True)
        findings = sp.explain(acts, table, concepts=cycle, group="prompt", seed=seed, device=device, show_progress=True)
        rings = [finding for finding in findings if "order" in finding.details]
        # Select the most frequent order across layers, without reference to the true order.
        orders = [finding.details["order"] for finding in rings]
        order = max(orders, key=orders.count, default=None)
        agreeing = [finding.site for finding in rings if finding.details["order"] == order]
        is_correct = order is not None and is_calendar_order(order, names)
        summary[cycle] = {"order": order, "sites": agreeing, "is_calendar_order": is_correct}
        introduction.append(
            f"The {cycle}s lie on a circle at {len(agreeing)} of {len(findings)} layers, in the order"
            f" {_format_cycle(order, names)}."
            f" That is {'' if is_correct else 'not '}calendar order."
            if order
            else f"No layer holds the {cycle}s on a circle."
        )
        details = [d for d in findings.details() if agreeing and d["finding"]["site"] == agreeing[len(agreeing) // 2]]
        sections.append(Section(f"{cycle.capitalize()}s", table=_build_table(list(findings), names), details=details))
        records += findings.records()
    if words:
        section, summary["unlabelled"] = _search_unlabelled_words(
            loaded_model, words, list(acts)[len(acts) // 2], seed, device
        )
        sections.append(section)
        introduction += section.text
    return Study(
        f"Calendar circles in {model}", summary, [Section(text=introduction), *sections], {"findings": records}
    )

"""CausalGym's template file, and minimal pairs drawn from it.

A slot named in ``label`` is filled by class. The others are the same in both members of a pair, and those whose
names agree up to a dot use the same filler index.
"""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import shapeprobe as sp
from shapeprobe.toolkit import existing, first_line

#: Each pair is patched both ways, which gives the paper's 400 training and 100 test examples.
TRAIN_PAIRS, TEST_PAIRS = 200, 50
_MAX_RESAMPLES = 20
# A slot with the space before it, or the fixed words between two slots.
_SEGMENT_PATTERN = re.compile(r" ?\{[^{}]+\}|(?:(?! ?\{).)+", re.DOTALL)

_Prompt = dict[str, str]


class _TaskEntry(TypedDict):
    """A task in the format of the published template file."""

    templates: list[str]
    label: str | list[str]
    labels: dict[str, list[str]]
    result_prepend_space: bool
    variables: dict[str, list[str] | dict[str, list[str]]]


@dataclass(frozen=True)
class TemplateTask:
    template: str
    by_class: list[str]  # the slots that are filled by class
    answers: dict[str, list[str]]
    fillers: dict[str, Any]  # a list, or one for each class

    @classmethod
    def from_entry(cls, entry: _TaskEntry) -> "TemplateTask":
        (template,), label, space = entry["templates"], entry["label"], " " * entry["result_prepend_space"]
        first, second = ((name, [space + word for word in words]) for name, words in entry["labels"].items())
        return cls(template, [label] if isinstance(label, str) else label, dict([first, second]), entry["variables"])

    def _sample_pair(self, start: str, rng: random.Random) -> list[_Prompt]:
        members: list[_Prompt] = [{"": start} for _ in self.answers]
        filler_indices: dict[str, int] = {}
        for part in _SEGMENT_PATTERN.findall(self.template):
            name, texts = part.strip(" {}"), [part] * 2
            if part.endswith("}"):
                options, space = self.fillers[name], " " * part.startswith(" ")
                if name in self.by_class:
                    texts = [space + rng.choice(options[kind]) for kind in self.answers]
                else:
                    slot_group = name[: name.find(".") + 1] or name
                    texts = [space + options[filler_indices.setdefault(slot_group, rng.randrange(len(options)))]] * 2
            while name in members[0]:
                name += "′"
            for member, text in zip(members, texts, strict=True):
                member[name] = text
        return members

    def sample_pairs(self, start: str, seed: int) -> "sp.MinimalPairs":
        """Sample the training pairs followed by the test pairs, each text prefixed with ``start``.

        As in the paper, a test pair is resampled, up to 20 times, while one of its sentences is in the training set.
        """
        rng = random.Random(seed)
        pairs = [self._sample_pair(start, rng) for _ in range(TRAIN_PAIRS)]
        seen = {tuple(member.values()) for pair in pairs for member in pair}
        for _ in range(TEST_PAIRS):
            attempts = [self._sample_pair(start, rng) for _ in range(_MAX_RESAMPLES)]
            pairs.append(min(attempts, key=lambda pair: sum(tuple(member.values()) in seen for member in pair)))
        first, second = ([rng.choice(words) for _ in pairs] for words in self.answers.values())
        return sp.MinimalPairs.of([pair[0] for pair in pairs], [pair[1] for pair in pairs], answers=(first, second))


def read_tasks(path: Path) -> dict[str, TemplateTask]:
    """Read the tasks in ``path`` and sample from each once, so that a malformed file fails before the model runs."""
    name, tasks = None, {}
    try:
        for name, entry in json.loads(existing(path).read_text("utf-8")).items():
            tasks[name] = TemplateTask.from_entry(entry)
            tasks[name].sample_pairs("", 0)
    except sp.InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        location = "" if name is None else f" (task {name})"
        raise sp.InputError(
            f"{path} is not a CausalGym template file, with one template and two classes to a task{location}:"
            f" {type(error).__name__}: {first_line(error)}"
        ) from error
    if not tasks:
        raise sp.InputError(f"{path} contains no tasks")
    return tasks

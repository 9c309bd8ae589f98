"""Rendering chat transcripts: the speed against plain ``apply_chat_template``, and a sweep of TRL's chat templates.

    python bench/transcripts.py [speed | scaling | sweep] [--transcripts N]

Times are wall-clock seconds. shapeprobe's include parsing the messages and locating every token's message and part.
``apply_chat_template`` gets all transcripts in one call. The sweep exits with status 1 if a transcript is misread.
"""

import argparse
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

from common import SMOL
from transformers import AutoTokenizer

from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.text.tokens import tokenise_inputs

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from transcript_sweep import check_transcript, generate_transcript, load_templates, make_byte_tokenizer

TIMED_TEMPLATES = ("smollm2", "qwen3", "llama3_1")
MAX_RATIO = 3


def generate_chats(count, turn_count=None):
    """Return transcripts with at most one call in a message, which all of ``TIMED_TEMPLATES`` accept."""
    chats = [generate_transcript(seed, turn_count)[0] for seed in range(count)]
    for message in (message for chat in chats for message in chat if "tool_calls" in message):
        message["tool_calls"] = message["tool_calls"][:1]
    return chats


def measure_seconds(tokenizer, chats):
    """Return the time of shapeprobe and that of ``apply_chat_template``."""
    started = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        tokenise_inputs(ModelInputs.from_values(chats, "tokens"), tokenizer, None)
    middle = time.perf_counter()
    tokenizer.apply_chat_template(chats, tokenizer_kwargs={"verbose": False})
    return middle - started, time.perf_counter() - middle


def load_timed_tokenizers():
    tokenizer, templates = AutoTokenizer.from_pretrained(SMOL), load_templates()
    for name in TIMED_TEMPLATES:
        tokenizer.chat_template = templates[name]
        measure_seconds(tokenizer, generate_chats(5))
        yield name, tokenizer


def report_speed(count):
    chats = generate_chats(count or 10_000)
    print(
        f"{len(chats):,} transcripts of {sum(map(len, chats)) / len(chats):.1f} messages; target {MAX_RATIO}x or less"
    )
    for name, tokenizer in load_timed_tokenizers():
        seconds, reference_seconds = measure_seconds(tokenizer, chats)
        print(f"{name:10} {seconds:6.2f} s against {reference_seconds:6.2f} s: {seconds / reference_seconds:.2f}x")


def report_scaling(count):
    chats = generate_chats(count or 20, turn_count=500)
    print("Microseconds per message, by messages in a transcript (apply_chat_template's in parentheses)")
    for name, tokenizer in load_timed_tokenizers():
        cells = []
        for message_count in (10, 100, 1000):
            shortened = [chat[:message_count] for chat in chats] * (1000 // message_count)
            times = [1e6 * seconds / sum(map(len, shortened)) for seconds in measure_seconds(tokenizer, shortened)]
            cells.append(f"{message_count:,}: {times[0]:.0f} ({times[1]:.0f})")
        print(f"{name:10}", *cells, sep="   ")


def report_sweep(count):
    tokenizer, templates, totals = make_byte_tokenizer(), load_templates(), Counter()
    count = count or 30
    for index, (name, template) in enumerate(templates.items()):
        tokenizer.chat_template = template
        for seed in range(index * count, (index + 1) * count):
            outcome = check_transcript(tokenizer, *generate_transcript(seed))
            if outcome not in ("right", "unrenderable"):
                print(f"{name}, seed {seed}: {outcome}")
            totals[outcome if outcome in ("right", "unrenderable", "refused") else "wrong"] += 1
    counts = ", ".join(f"{totals[outcome]:,} {outcome}" for outcome in ("right", "wrong", "refused"))
    print(f"{len(templates)} templates: {counts}; apply_chat_template itself rejects {totals['unrenderable']:,} more")
    if totals["wrong"]:
        sys.exit(1)


def main():
    jobs = {"speed": report_speed, "scaling": report_scaling, "sweep": report_sweep}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", nargs="?", choices=jobs)
    parser.add_argument("--transcripts", type=int, help="How many to time, or to check under each template.")
    arguments = parser.parse_args()
    for name in [arguments.job] if arguments.job else jobs:
        jobs[name](arguments.transcripts)


if __name__ == "__main__":
    main()

"""Test whether a chat model represents a fact by person or relative to the speaker, as Othello-GPT does its board."""

import numpy as np

import shapeprobe as sp
from shapeprobe import Section, Study
from shapeprobe.toolkit import lines

_PEOPLE = ("Alice", "Bob")
_CONVERSATION_COUNT = 160
_TURN_COUNT = 6
_REMARKS = [
    "How is your pet?",
    "Mine is asleep again.",
    "I need to buy pet food.",
    "We saw the vet today.",
    "Mine woke me up early.",
    "Does yours like the garden?",
    "I took a photo of mine.",
    "Yours sounds lovely.",
    "What do you feed yours?",
    "Mine hates the rain.",
]
_OPENINGS = [
    "I am {} and I have a {}.",
    "My name is {}. My pet is a {}.",
    "Hi, {} here. I own a {}.",
    "This is {}, and I keep a {}.",
]


def generate_conversations(count: int, seed: int) -> list[list[dict[str, str]]]:
    """Generate chats between a dog owner and a cat owner. Only the turns after both introductions are labelled."""
    rng = np.random.default_rng(seed)
    chats = []
    for first_speaker, owner in rng.integers(2, size=(count, 2)):
        chat = []
        for turn in range(_TURN_COUNT):
            speaker = (first_speaker + turn) % 2
            message = {"role": ("user", "assistant")[turn % 2], "speaker": _PEOPLE[speaker]}
            if turn < 2:
                chat.append(
                    message
                    | {"content": rng.choice(_OPENINGS).format(_PEOPLE[speaker], "dog" if speaker == owner else "cat")}
                )
            else:
                labels = {"absolute": _PEOPLE[owner], "relative": "speaker" if speaker == owner else "other"}
                chat.append(message | {"content": str(rng.choice(_REMARKS))} | labels)
        chats.append(chat)
    return chats


def run_study(model: str, seed: int = 0, device: str | None = None) -> Study:
    chats, loaded_model = generate_conversations(_CONVERSATION_COUNT, seed), sp.load(model, device=device)
    blocks = [site for site in sp.list_sites(loaded_model)["site"] if site.startswith("block")]
    sites = blocks[len(blocks) // 6 :: max(1, len(blocks) // 5)]
    acts = sp.capture(loaded_model, chats, sites=sites, pool="tokens", show_progress=True)
    findings = sp.explain(
        acts,
        {"messages": chats},
        concepts=["absolute", "relative"],
        seed=seed,
        device=device,
        show_progress=True,
    )
    by_label = {label: [findings.find(site, label) for site in sites] for label in ("absolute", "relative")}
    best = {
        label: max(label_findings, key=lambda f: f.competitors[0]["validation_accuracy"])
        for label, label_findings in by_label.items()
    }
    summary = {
        label: {
            "site": f.site,
            "shape": f.shape,
            "context": f.context,
            "accuracy": f.accuracy,
            "linear_accuracy": f.linear_accuracy,
        }
        for label, f in best.items()
    }
    series = {
        f"{label}, {name}": [getattr(f, key) for f in label_findings]
        for label, label_findings in by_label.items()
        for name, key in (("linear", "linear_accuracy"), ("best shape", "accuracy"))
    }
    rows = [[f.site, f.concept, f.shape, ", ".join(f.context), f.linear_accuracy, f.accuracy] for f in findings]
    description = (
        f"In {len(chats)} generated conversations, Alice and Bob each say who they are and whether they have a"
        " dog or a cat."
        " Every later token is labelled twice: absolute (which person has the dog) and relative (whether the"
        " current speaker has it)."
    )
    caption = "Each site's linear probe and best shape, on the tokens of all test conversations."
    sections = [
        Section(text=[finding.sentence for finding in best.values()]),
        Section(
            "By layer",
            [description],
            [["site", "label", "shape", "context", "linear", "best shape"], *rows],
            [lines("Who has the dog", sites, series, ("site", "balanced accuracy"), caption)],
        ),
        Section("What the search finds", details=findings.details()[:2]),
    ]
    return Study(f"Absolute and relative facts in {model}", summary, sections, {"findings": findings.records()})

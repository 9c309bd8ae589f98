"""Labelled sentences generated from templates, so that demos and studies need no external files."""

import re
from importlib.resources import files

import numpy as np
import pandas as pd

_PEOPLE = [
    "The neighbour",
    "A teacher",
    "My cousin",
    "The pilot",
    "Our landlord",
    "A student",
    "The baker",
    "Her uncle",
    "The nurse",
    "A tourist",
]
_VERBS = [
    ("noticed", "notice"),
    ("described", "describe"),
    ("photographed", "photograph"),
    ("remembered", "remember"),
    ("found", "find"),
    ("drew", "draw"),
]
_POSITIVE_ADJECTIVES = [
    "wonderful",
    "lovely",
    "excellent",
    "delightful",
    "superb",
    "charming",
    "splendid",
    "marvellous",
]
_NEGATIVE_ADJECTIVES = ["dreadful", "awful", "horrible", "disgusting", "terrible", "miserable", "nasty", "hideous"]
_COLOURS = ["red", "blue", "green", "yellow", "purple", "orange", "pink", "black"]
_ANIMALS = ["horses", "rabbits", "goats", "parrots", "foxes", "kittens", "turtles", "owls", "camels", "frogs"]
_OBJECTS = ["chairs", "lamps", "ladders", "buckets", "clocks", "boxes", "mirrors", "hammers", "kettles", "baskets"]
_NUMBERS = ["three", "four", "five", "six", "seven", "nine", "twelve", "twenty"]
_WEATHER = [
    "in the rain",
    "during a snowstorm",
    "in thick fog",
    "during the thunderstorm",
    "in a gale",
    "in the hail",
]
_OCCASIONS = [
    "after the meeting",
    "before work",
    "near the station",
    "at the library",
    "behind the school",
    "by the door",
]
_COUNTRIES = ["Peru", "Kenya", "Norway", "Japan", "Canada", "Egypt", "Chile", "India", "Spain", "Vietnam"]


def feature_sentences(rows: int, seed: int = 0) -> pd.DataFrame:
    """Generate ``rows`` sentences in a ``text`` column, with seven independent binary features."""
    rng = np.random.default_rng(seed)
    features = ["positive", "animal", "colour", "number", "weather", "country", "question"]
    table = pd.DataFrame(rng.integers(2, size=(rows, len(features))), columns=features)

    def choose_word(words: list) -> str:
        return words[rng.integers(len(words))]

    texts = []
    for positive, animal, colour, number, weather, country, question in table.to_numpy():
        words = [
            choose_word(_NUMBERS) if number else "some",
            choose_word(_POSITIVE_ADJECTIVES if positive else _NEGATIVE_ADJECTIVES),
            choose_word(_COLOURS) * colour,
        ]
        words += [
            choose_word(_ANIMALS if animal else _OBJECTS),
            choose_word(_WEATHER if weather else _OCCASIONS),
            f"in {choose_word(_COUNTRIES)}" * country,
        ]
        person, verb, rest = choose_word(_PEOPLE), choose_word(_VERBS), " ".join(filter(None, words))
        texts.append(f"Did {person.lower()} {verb[1]} {rest}?" if question else f"{person} {verb[0]} {rest}.")
    return table.assign(text=texts)[["text", *features]]


def _parse_degrees(text: str, digits: int) -> float:
    return float(text[: digits + 1]) + float(text[0] + text[digits + 1 : digits + 3]) / 60


def places() -> pd.DataFrame:
    """Return each country with one city and that city's coordinates, from the public-domain tz database."""
    zones = files("tzdata.zoneinfo")

    def read_rows(name: str) -> list[list[str]]:
        return [
            line.split("\t")
            for line in zones.joinpath(name).read_text(encoding="utf-8").splitlines()
            if line[:1] != "#"
        ]

    countries = dict(read_rows("iso3166.tab"))
    rows = []
    for code, position, zone, *_ in read_rows("zone.tab"):
        north, east = re.findall(r"[+-]\d+", position)
        city = zone.rpartition("/")[2].replace("_", " ")
        rows.append((countries[code], city, _parse_degrees(north, 2), _parse_degrees(east, 3)))
    return pd.DataFrame(rows, columns=["country", "city", "latitude", "longitude"]).drop_duplicates(
        "country", ignore_index=True
    )


def country_sentences(rows: int, seed: int = 0) -> pd.DataFrame:
    """Generate ``rows`` sentences about a country, with its ``latitude``, ``longitude`` and two binary features."""
    rng = np.random.default_rng(seed)
    table = places().sample(rows, replace=True, random_state=rng).reset_index(drop=True)
    table["positive"], table["question"] = rng.integers(2, size=(2, rows))
    texts = []
    for row in table.itertuples():
        person, adjective = (
            rng.choice(_PEOPLE),
            rng.choice(_POSITIVE_ADJECTIVES if row.positive else _NEGATIVE_ADJECTIVES),
        )
        trip = f"a {adjective} {rng.choice(['week', 'trip', 'holiday', 'year'])} in {row.country}"
        texts.append(f"Did {person.lower()} have {trip}?" if row.question else f"{person} had {trip}.")
    return table.assign(text=texts)[["text", "positive", "question", "latitude", "longitude"]]


_NOUNS = [
    "author",
    "pilot",
    "teacher",
    "farmer",
    "doctor",
    "senator",
    "student",
    "driver",
    "painter",
    "singer",
    "lawyer",
    "nurse",
    "manager",
    "dancer",
    "officer",
    "baker",
    "soldier",
    "writer",
    "player",
    "worker",
    "artist",
    "guard",
    "judge",
    "coach",
    "banker",
    "sailor",
    "hunter",
    "miner",
    "poet",
    "chef",
    "clerk",
    "agent",
    "priest",
    "tourist",
    "editor",
    "actor",
    "scientist",
    "engineer",
    "neighbor",
    "customer",
]


def agreement_sentences(rows: int, seed: int = 0) -> pd.DataFrame:
    """Generate up to ``rows`` prefixes that continue with "is" or "are", labelled by ``noun`` and ``plural``."""
    rng = np.random.default_rng(seed)
    nouns, plural = rng.choice(_NOUNS, rows), rng.integers(2, size=rows)
    adjectives = rng.choice(["old", "young", "tall", "famous", "quiet", "new"], rows)
    locations = rng.choice(
        ["near the car", "behind the house", "in the room", "by the river", "at the gate", "from the city"],
        rows,
    )
    texts = [
        f"The {adjective} {noun}{'s' * is_plural} {location}"
        for adjective, noun, is_plural, location in zip(adjectives, nouns, plural, locations, strict=True)
    ]
    return pd.DataFrame({"text": texts, "plural": plural, "noun": nouns}).drop_duplicates(ignore_index=True)

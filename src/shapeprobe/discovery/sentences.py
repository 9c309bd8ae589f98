"""Report sentences for the variables and structures that ``discover`` returns."""

from collections.abc import Mapping, Sequence

from shapeprobe.core.errors import format_names
from shapeprobe.core.text import format_count
from shapeprobe.discovery.results import ColumnMatch, Effect, Level, Match, SiteSearch, Structure, Variable

# The minimum correlation at which a variable is reported as matching a column, not merely correlated with it.
_MIN_MATCH_CORRELATION = 0.8
_MAX_LISTED_MEMBERS, _MAX_NAME_LENGTH = 14, 28


def _format_fraction(value: float) -> str:
    return f"{value:.0%}" if 0.02 < value < 0.98 else f"{value:.1%}"


def format_match(match: Match) -> str:
    return f"high {match.column}" if match.value is None else f"{match.column} = {match.value}"


def describe_variable(variable: Variable) -> str:
    fractions = [_format_fraction(level.share) for level in variable.levels]
    prefix = f"At {variable.site}, {variable.name}"
    if variable.kind == "radius":
        predicate = (
            f"is a radius: {fractions[0]} of the rows lie near the centre of a plane, and {fractions[1]} around them"
        )
    elif variable.kind == "part":
        parent = f"a level of {variable.within}" if variable.within else "a larger set of rows"
        predicate = f"marks {fractions[1]} of the rows, one of two parts into which {parent} splits"
    else:
        fraction_list = f"{', '.join(fractions[:-1])} and {fractions[-1]}"
        predicate = f"has {len(fractions)} levels along a direction, with {fraction_list} of the rows"
    parts = [f"{prefix} {predicate} (clarity {variable.clarity:.2f})."]
    if variable.match:
        parts.append(_describe_match(variable.match))
    elif (marked_level := variable.marked).examples:
        level_index = next(k for k, level in enumerate(variable.levels) if level is marked_level)
        verb = "favours the words" if marked_level.words else "has rows such as"
        parts.append(f"Level {level_index} {verb} {summarise_level(marked_level)}.")
    if variable.twins:
        parts.append(f"It is also found at {format_names(twin.site for twin in variable.twins)}.")
    return " ".join([*parts, *([_describe_effect(variable.effect)] if variable.effect else [])])


def _describe_match(match: Match) -> str:
    is_single, is_equivalent = len(match.levels) == 1, match.correlation >= _MIN_MATCH_CORRELATION
    levels = f"Level {match.levels[0]}" if is_single else f"Levels {match.levels[0]} to {match.levels[-1]}"
    if is_equivalent and match.agreement is not None:
        verb = "matches" if is_single else "match"
        return f"{levels} {verb} {format_match(match)} on {match.agreement:.1%} of the rows."
    verb = ("goes" if is_single else "go") + " in part" * (not is_equivalent)
    return f"{levels} {verb} with {format_match(match)} (correlation {match.correlation:.2f})."


def _describe_effect(effect: Effect) -> str:
    if not effect.full_patch > 0:
        return "The output does not depend on this site, so its effect cannot be tested."
    output_name = f"output {effect.output}" if effect.output else "the output"
    random_fraction = effect.random / effect.full_patch
    clause = f"Changing it moves {output_name} by {effect.share:z.0%} of what replacing the whole site does"
    if effect.interval[0] <= 0:
        return f"{clause}, which is not measurably more than a random edit as long ({random_fraction:z.0%})."
    return f"{clause}; a random edit as long gives {random_fraction:z.0%}."


def describe_column_match(match: ColumnMatch) -> str:
    expression = " XOR ".join(match.variables)
    return f"At {match.site}, {match.column} is {expression}, or its opposite, on {match.agreement:.1%} of the rows."


def name_members(members: Sequence[Level]) -> list[str]:
    """Name each cluster by its most discriminative word, and each row by its text without the common prefix."""
    texts = [member.examples[0] for member in members if member.examples]
    if len(texts) < len(members):
        return [f"row {member.rows[0]}" if member.rows else "?" for member in members]
    names = zip(members, _shorten_texts(texts), strict=True)
    return [member.words[0] if member.words else text for member, text in names]


def summarise_level(level: Level) -> str:
    """Join up to four of the discriminative words of ``level``, or of its examples if it has none."""
    return ", ".join((level.words or _shorten_texts(level.examples or []))[:4])


def _shorten_texts(texts: Sequence[str]) -> list[str]:
    prefix_length = next((k for k, characters in enumerate(zip(*texts, strict=False)) if len(set(characters)) > 1), 0)
    suffixes = [text[texts[0][:prefix_length].rfind(" ") + 1 :].strip() for text in texts]
    return [suffix if len(suffix) <= _MAX_NAME_LENGTH else "…" + suffix[-_MAX_NAME_LENGTH:] for suffix in suffixes]


def describe_structure(structure: Structure, variables: Mapping[str, Variable]) -> str:
    related = [variables[name] for name in structure.variables]
    names = [
        f"{v.name} ({v.match.column})" if v.match and v.match.correlation >= _MIN_MATCH_CORRELATION else v.name
        for v in related
    ]
    prefix, clarity = f"At {structure.site},", f"clarity {structure.clarity:.2f}"
    if structure.kind == "shell":
        axes_clause = f", and {' and '.join(names[1:3])} {'lies' if len(related) == 2 else 'lie'} along it" * (
            len(related) > 1
        )
        return f"{prefix} {structure.name} is a plane whose radius is {names[0]}{axes_clause} ({clarity})."
    if structure.kind == "signs":
        suffix = f" at {related[2].site}" * (related[2].site != structure.site)
        return f"{prefix} {structure.name} is the plane of {names[0]} and {names[1]}: their XOR is {names[2]}{suffix}."
    if structure.kind == "ring":
        return f"{prefix} {structure.name} is an unbroken ring: a plane whose rows keep off its centre ({clarity})."
    members = name_members(structure.members)
    member_list = ", ".join(
        members if len(members) <= _MAX_LISTED_MEMBERS else [*members[: _MAX_LISTED_MEMBERS - 2], "…", members[-1]]
    )
    if structure.kind == "clusters":
        return f"{prefix} {structure.name} is {len(members)} clusters in no order that these rows show: {member_list}."
    path = "round a loop" if structure.kind == "loop" else "in order along a curve"
    noun = "clusters" if structure.clustered else "rows"
    verb = "lie" if structure.settled else "may lie"
    return f"{prefix} {structure.name} is {len(members)} {noun} that {verb} {path}: {member_list} ({clarity})."


def describe_search_limits(search: SiteSearch) -> list[str]:
    """Return a sentence for each condition that limited ``search``."""
    notes = []
    if not search.finished:
        notes.append("the time ran out, so more seconds may find more, and another run may differ")
    if search.clusters:
        notes.append(
            "the rows fall into tight clusters, as tokens or repeated things do;"
            " a variable counts only if it holds for clusters that the search did not see"
        )
    if search.gap:
        notes.append(
            "neighbouring rows are correlated, so the halves are contiguous blocks with a gap of"
            f" {format_count(search.gap, 'row')}, and each block counts as one observation"
        )
    if search.left_out:
        notes.append(f"{format_count(search.left_out, 'less clear variable')} did not fit within the most asked for")
    return [f"At {search.site}, {note}." for note in notes]

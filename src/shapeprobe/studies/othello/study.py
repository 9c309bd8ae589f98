"""Recover Othello-GPT's mine/theirs representation from black/white labels, then edit its board state."""

from pathlib import Path
from typing import Any, TypedDict

import numpy as np

import shapeprobe as sp
from shapeprobe import Section, Study
from shapeprobe.studies.othello.boards import CORNERS, BoardPositions
from shapeprobe.studies.othello.checkpoint import BUNDLED_CHECKPOINT, load_gpt
from shapeprobe.studies.othello.drawing import plot_square_values
from shapeprobe.studies.othello.edit_results import evaluate_edits
from shapeprobe.studies.othello.editing import EditCases
from shapeprobe.studies.othello.engine import generate_random_games
from shapeprobe.studies.othello.gpt import OthelloGPT, build_gpt
from shapeprobe.studies.othello.pgn import read_pgn
from shapeprobe.studies.othello.probing import CapturedPositions, fit_linear_probe, probe_by_parity
from shapeprobe.studies.othello.unlabelled import find_board
from shapeprobe.toolkit import heat_map, lines, pick_device, progress

GAME_COUNTS = {"train": 400, "val": 50, "test": 150}
CASE_COUNTS = {"val": 120, "test": 1000}
_EXTRA_HEADS_NOTE = "It was trained with extra heads, since thrown away, that push it toward a board."
_COLOURS = np.array(["empty", "black", "white"])


class GateSummary(TypedDict):
    searched_site: str
    shape: str
    gated_accuracy: float
    relative_on_same_rows: float
    gate_agreement: float | None


def run_study(source: str | None = None, pgn: Path | None = None, seed: int = 0, device: str | None = None) -> Study:
    tournament = None if pgn is None else BoardPositions(read_pgn(pgn))
    model, training = load_gpt(source or BUNDLED_CHECKPOINT)
    model = model.to(pick_device(device))
    train, val, test = (
        CapturedPositions.from_positions(model, BoardPositions(generate_random_games(count, 10 * seed + offset)))
        for offset, count in enumerate(GAME_COUNTS.values(), 1)
    )
    probes, mlps, layers = _probe_layers(model, train, test, seed, device)
    best_site = max(probes, key=lambda site: probes[site].score(val.acts[site], val.positions.relative))
    summary: dict[str, Any] = {
        "site": best_site,
        "legal_rate": BoardPositions(generate_random_games(1000, 10 * seed + 4)).measure_legal_rate(model),
        **layers[best_site],
    }
    if tournament is not None:
        sample = CapturedPositions.from_positions(
            model, BoardPositions(tournament.games[:: max(1, len(tournament.games) // 300)])
        )
        accuracy = probes[best_site].score(sample.acts[best_site], sample.positions.relative)
        summary["tournament"] = {
            "games": len(tournament.games),
            "legal_rate": tournament.measure_legal_rate(model),
            "linear_relative": accuracy,
        }
    # To keep mine/theirs out of the search, its site is selected by the MLP probe's accuracy on colours.
    sites = list(mlps)
    searched_site = max(sites, key=lambda site: mlps[site].score(val.acts[site], val.positions.colour))
    search_section, gate_summary, records = _search_colour_shape(model, searched_site, seed, device)
    edit_section, edit_summary = evaluate_edits(
        model,
        train,
        probes,
        # Later layers may not encode the player to move, so their colour probes give no useful gradient.
        {site: mlps[site] for site in sites[: sites.index(searched_site) + 1]},
        *(EditCases.sample_random(count, 10 * seed + offset) for offset, count in enumerate(CASE_COUNTS.values(), 6)),
    )
    board_section, unlabelled = find_board(model, best_site, train, test, seed, device)
    summary |= {**gate_summary, **edit_summary, "unlabelled": unlabelled}
    introduction = [
        f"The model's top move is legal {summary['legal_rate']:.1%} of the time."
        f" At {searched_site} a linear probe reads black/white at {layers[searched_site]['linear_colour']:.1%},"
        f" and an MLP at {layers[searched_site]['mlp_colour']:.1%}."
        f" A linear probe reads mine/theirs best at {best_site}, at {summary['linear_relative']:.1%}.",
        search_section.text[0],
        board_section.text[0],
        "Flipping one disc along its probe direction cuts the wrong legal moves from"
        f" {summary['errors_before_edit']:.2f} to {summary['errors_after_edit']:.2f}.",
    ]
    if tournament_summary := summary.get("tournament"):
        introduction.append(
            f"On {tournament_summary['games']:,} tournament games the top move is legal"
            f" {tournament_summary['legal_rate']:.1%} of the time, and the same mine/theirs probe reads"
            f" {tournament_summary['linear_relative']:.1%}."
        )
    if training:
        introduction.append(
            _EXTRA_HEADS_NOTE if training.get("extra_heads", True) else "It was trained with no extra heads."
        )
    sections = [
        Section(text=introduction),
        _build_layers_section(layers),
        search_section,
        board_section,
        _build_details_section(train, test, probes, best_site, device),
        edit_section,
    ]
    return Study("Othello-GPT's board", summary, sections, {"training": training, "findings": records})


def _probe_layers(
    model: OthelloGPT, train: CapturedPositions, test: CapturedPositions, seed: int, device: str | None
) -> tuple[dict[str, sp.LinearProbe], dict[str, sp.MLPProbe], dict[str, dict[str, float]]]:
    untrained = build_gpt(model.size, seed).to(pick_device(device))
    untrained_splits = [
        CapturedPositions.from_positions(untrained, BoardPositions(split.positions.games[:150]))
        for split in (train, test)
    ]
    colour, relative, test_colour, test_relative = (
        getattr(split.positions, name) for split in (train, test) for name in ("colour", "relative")
    )
    probes, mlps, layers = {}, {}, {}
    with progress("Probing layers", len(train.acts), show=True) as advance:
        for site in train.acts:
            x, x_test = train.acts[site], test.acts[site]
            probes[site] = fit_linear_probe(x, relative, device)
            mlps[site] = sp.MLPProbe(shared=True, random_state=seed, device=device).fit(
                x, colour, groups=np.asarray(train.acts.tokens)[:, 0]
            )
            layers[site] = {
                "linear_colour": fit_linear_probe(x, colour, device).score(x_test, test_colour),
                "mlp_colour": mlps[site].score(x_test, test_colour),
                "linear_relative": probes[site].score(x_test, test_relative),
                "untrained_relative": fit_linear_probe(
                    untrained_splits[0].acts[site], untrained_splits[0].positions.relative, device
                ).score(untrained_splits[1].acts[site], untrained_splits[1].positions.relative),
                "linear_turn": fit_linear_probe(x, train.positions.black_to_move, device).score(
                    x_test, test.positions.black_to_move
                ),
            }
            advance(1)
    return probes, mlps, layers


def _build_layers_section(layers: dict[str, dict[str, float]]) -> Section:
    names = [
        "linear, black/white",
        "MLP, black/white",
        "linear, mine/theirs",
        "untrained network, mine/theirs",
        "linear, whose turn",
    ]
    series = {name: [list(scores.values())[i] for scores in layers.values()] for i, name in enumerate(names)}
    rows = [[site, *scores.values()] for site, scores in layers.items()]
    published = ["published, 8 layers × 512", "0.75", "0.987", "0.996", "", ""]
    caption = "Each site's own probes, on the positions of the test games."
    return Section(
        "Layer by layer",
        table=[["site", *names], *rows, published],
        figures=[lines("Board probes", list(layers), series, ("site", "accuracy"), caption)],
    )


def _search_colour_shape(
    model: OthelloGPT, site: str, seed: int, device: str | None
) -> tuple[Section, GateSummary, list[dict[str, Any]]]:
    """Run the shape search on colour labels at ``site``, with the default sequence contexts and with none."""
    positions = BoardPositions(generate_random_games(400, 10 * seed + 5))
    acts = sp.capture(model, positions.sequences, sites=site, pool="tokens")
    is_test = np.asarray(acts.tokens)[:, 0] >= 340
    settings: sp.DataKeywords = {"split": is_test, "seed": seed, "device": device, "show_progress": True}
    context_options: list[list[str] | None] = [None, []]
    runs = [
        sp.explain(acts, {"board": _COLOURS[positions.colour]}, contexts=contexts, **settings)
        for contexts in context_options
    ]
    with_contexts, without_contexts = (findings[0] for findings in runs)
    relative_probe = sp.LinearProbe(class_weight="balanced", C=1.0, tol=1e-3, device=device).fit(
        acts[site][~is_test], positions.relative[~is_test]
    )
    gate = runs[1].new_columns().filter(like=" gate ")
    agreement = (
        float((gate.iloc[:, 0].to_numpy() == positions.black_to_move)[is_test].mean()) if gate.shape[1] else None
    )
    summary: GateSummary = {
        "searched_site": site,
        "shape": with_contexts.shape,
        "gated_accuracy": with_contexts.plain_accuracy,
        "relative_on_same_rows": relative_probe.score(acts[site][is_test], positions.relative[is_test]),
        "gate_agreement": None if agreement is None else max(agreement, 1 - agreement),
    }
    text = [
        f"Given only colours: {with_contexts.sentence}",
        f"In plain accuracy that is {with_contexts.plain_accuracy:.1%}, against"
        f" {summary['relative_on_same_rows']:.1%} for a probe that is told mine/theirs.",
        f"With every context withheld: {without_contexts.sentence}",
    ]
    if agreement is not None:
        text.append(
            f"That learned gate matches whose turn it is on {summary['gate_agreement']:.1%} of held-out positions."
        )
    figures = [figure for name, figure in runs[0].figures().items() if "members" in name]
    return (
        Section("Found without being told", text, figures=figures),
        summary,
        [*runs[0].records(), *runs[1].records()],
    )


def _build_details_section(
    train: CapturedPositions,
    test: CapturedPositions,
    probes: dict[str, sp.LinearProbe],
    best_site: str,
    device: str | None,
) -> Section:
    sites, relative, moves = list(probes), test.positions.relative, test.positions.move_number
    correct = probes[best_site].predict(test.acts[best_site]) == relative
    parity = probe_by_parity(train, test, best_site, device)
    transfer = [[probes[fitted].score(test.acts[tested][::4], relative[::4]) for tested in sites] for fitted in sites]
    move_numbers = np.unique(moves).tolist()
    table: list[list[Any]] = [
        ["Measure", "Value"],
        *([f"Black/white: {name.replace('_', ' ')}", value] for name, value in parity.items()),
        ["Mine/theirs: the four corners", float(correct[:, CORNERS].mean())],
        ["Mine/theirs: every other square", float(np.delete(correct, CORNERS, 1).mean())],
    ]
    caption = f"The linear probe at {best_site}, on all {len(correct):,} test positions."
    figures = [
        plot_square_values("Mine/theirs accuracy by square", correct.mean(0), (0.75, 1), caption),
        lines(
            "Mine/theirs accuracy by move",
            move_numbers,
            {best_site: [float(correct[moves == n].mean()) for n in move_numbers]},
            ("move", "accuracy"),
            caption,
        ),
        heat_map(
            "One layer's probe on another, with no refitting",
            transfer,
            sites,
            sites,
            (0.5, 1),
            ("tested on", "fitted on"),
            caption=f"The linear probes, on {len(relative[::4]):,} of the {len(relative):,} test positions.",
        ),
    ]
    return Section(f"A closer look at {best_site}", table=table, figures=figures)

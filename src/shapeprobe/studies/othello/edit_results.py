"""The hyperparameter sweep over board edits, and its report section."""

from typing import TypedDict

import numpy as np

import shapeprobe as sp
from shapeprobe import Section
from shapeprobe.studies.othello.boards import MINE, THEIRS, select_top_moves
from shapeprobe.studies.othello.drawing import plot_edited_board, plot_square_values
from shapeprobe.studies.othello.editing import BoardEditor, EditCases, EditSetting
from shapeprobe.studies.othello.gpt import OthelloGPT
from shapeprobe.studies.othello.probing import CapturedPositions, compute_colour_axes
from shapeprobe.toolkit import heat_map, progress


class EditErrors(TypedDict):
    errors_before_edit: float
    errors_after_edit: float
    errors: dict[str, float]


def _build_editor(
    model: OthelloGPT, train: CapturedPositions, probes: dict[str, sp.LinearProbe], mlps: dict[str, sp.MLPProbe]
) -> BoardEditor:
    board = train.positions.relative
    axes = {
        site: sp.FamilyAxes.fit(train.acts.tensor(site), board, compute_colour_axes(probe), classes=(MINE, THEIRS))
        for site, probe in probes.items()
    }
    return BoardEditor(sp.load(model), axes, mlps)


def evaluate_edits(
    model: OthelloGPT,
    train: CapturedPositions,
    probes: dict[str, sp.LinearProbe],
    mlps: dict[str, sp.MLPProbe],
    val: EditCases,
    test: EditCases,
) -> tuple[Section, EditErrors]:
    editor = _build_editor(model, train, probes, mlps)
    with progress("Sweeping edits", 1, show=True):
        sweep = editor.sweep_settings(val)
    best_settings: dict[str, EditSetting | None] = {"none": None}
    best_settings |= {
        method: min((s for s in sweep if s.method == method), key=sweep.__getitem__)
        for method in dict.fromkeys(s.method for s in sweep)
    }
    best_settings["random"] = best_settings["add"] and best_settings["add"]._replace(method="random")
    logits = {method: editor.compute_logits(test, setting) for method, setting in best_settings.items()}
    errors = {method: test.count_errors(values) for method, values in logits.items()}
    best_linear_method = min((s for s in sweep if s.method != "gradient"), key=sweep.__getitem__).method
    names = {
        "none": "No edit",
        "add": "Add the probe direction",
        "negate": "Negate it",
        "gradient": "Gradient descent through the MLP probe",
        "random": "Add a random direction",
    }
    rows = [
        [names[m], _format_site_range(s) if s else "", s.strength if s else "", float(errors[m].mean())]
        for m, s in best_settings.items()
    ]
    squares = test.squares.numpy()
    by_square = np.array(
        [
            errors[best_linear_method][squares == square].mean() if (squares == square).any() else np.nan
            for square in range(64)
        ]
    )
    caption = f"Edits along the linear probes' directions: the mean over all {len(squares):,} test cases."
    figures = [plot_square_values("Errors after the linear edit, by square", by_square, (0, 2), caption)]
    for method in ("add", "negate"):
        spans, strengths = (
            list(dict.fromkeys(key(s) for s in sweep if s.method == method))
            for key in (lambda s: s.sites, lambda s: s.strength)
        )
        grid = [[sweep[EditSetting(method, span, strength)] for strength in strengths] for span in spans]
        labels = [_format_site_range(EditSetting(method, span, 0)) for span in spans]
        figures.append(
            heat_map(
                f"{names[method]}: errors on validation cases",
                grid,
                labels,
                [f"{s:g}" for s in strengths],
                (0, 3),
                ("strength", ""),
                caption=f"Edits along the linear probes' directions: the mean over all {len(val.sequences):,} cases.",
            )
        )
    # Plot the first case of 25 moves, regardless of its outcome.
    case = next(i for i, sequence in enumerate(test.sequences) if len(sequence) == 25)
    flipped = np.where(np.arange(64) == squares[case], -test.board[case] % 3, test.board[case])
    for title, board, method in (
        ("Before the edit", test.board[case], "none"),
        ("After the linear edit", flipped, best_linear_method),
    ):
        legal = test.legal_before if method == "none" else test.legal
        figures.insert(
            int(method != "none"),
            plot_edited_board(title, board, legal[case], select_top_moves(logits[method], legal)[case], squares[case]),
        )
    text = [
        f"Settings were chosen on {len(val.sequences)} validation cases and scored on {len(test.sequences):,}"
        " others. An error is a false or a missed"
        " legal move on the edited board. Published for the 8 × 512 model: 2.72 with no edit and 0.10 with the"
        " linear edit."
    ]
    summary: EditErrors = {
        "errors_before_edit": float(errors["none"].mean()),
        "errors_after_edit": float(errors[best_linear_method].mean()),
        "errors": {m: float(e.mean()) for m, e in errors.items()},
    }
    return Section("Editing the board", text, [["Edit", "Layers", "Strength", "Errors"], *rows], figures), summary


def _format_site_range(setting: EditSetting) -> str:
    return " to ".join(dict.fromkeys((setting.sites[0], setting.sites[-1])))

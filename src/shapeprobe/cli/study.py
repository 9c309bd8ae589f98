from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from shapeprobe.cli import options as o
from shapeprobe.core.files import STUDY

app = Typer(help="Worked studies that reproduce, or test, published results.", no_args_is_help=True)

OutputDirectory = Annotated[Path | None, Option(help="The directory for the report; by default study-NAME.")]
StudyModel = Annotated[str, Option(help="The model to study.")]
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"


def _resolve_output_directory(out: Path | None, name: str, *inputs: object) -> Path:
    out = out or Path(f"study-{name}")
    o.check_output_path(out, STUDY, *inputs)
    return out


@app.command()
def puzzle(
    data: Annotated[
        Path,
        Option(help="The directory with the puzzle's model.pt, train.jsonl, test.jsonl and feature_names.json."),
    ] = Path(),
    out: OutputDirectory = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Analyse BlueDot's puzzle model end to end, and compare with the published figures."""
    from shapeprobe.studies.puzzle import run_study

    out = _resolve_output_directory(out, "puzzle")
    o.emit_result(run_study(data, seed, device), out, as_json, examples)


@app.command()
def truth(
    data: Annotated[
        list[Path] | None, Option(help="Statements, then their negations; by default they are generated.")
    ] = None,
    model: StudyModel = SMOL,
    group: Annotated[str, Option(help="The column to split by.")] = "city",
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    out: OutputDirectory = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Test whether a truth probe fitted on statements generalises to their negations."""
    from shapeprobe.studies.truth import run_study

    out = _resolve_output_directory(out, "truth", data)
    o.emit_result(
        run_study(data, model, group, seed, device, columns=columns, encoding=encoding), out, as_json, examples
    )


@app.command()
def calendar(
    model: StudyModel = GPT2,
    words: Annotated[int, Option(min=0, help="How many common words to search with no labels; 0 for none.")] = 6000,
    out: OutputDirectory = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Fit circles to weekdays and months, recover their order, and detect them among unlabelled words."""
    from shapeprobe.studies.calendar import run_study

    out = _resolve_output_directory(out, "calendar")
    o.emit_result(run_study(model, seed, device, words), out, as_json, examples)


@app.command()
def numbers(
    model: StudyModel = GPT2,
    out: OutputDirectory = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Measure the geometry of numbers, years and positions in each layer."""
    from shapeprobe.studies.numbers import run_study

    out = _resolve_output_directory(out, "numbers", model)
    o.emit_result(run_study(model, seed, device), out, as_json, examples)


@app.command()
def grokking(
    out: OutputDirectory = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Train a network on modular addition, track the emergence of its circles, and add by rotating them."""
    from shapeprobe.studies.grokking.study import run_study

    out = _resolve_output_directory(out, "grokking")
    o.emit_result(run_study(seed, device), out, as_json, examples)


@app.command()
def othello(
    model: Annotated[
        str | None,
        Option(help="A checkpoint, or NeelNanda/Othello-GPT-Transformer-Lens; by default the one shipped."),
    ] = None,
    data: Annotated[Path | None, Option(help="A PGN file of real games to score as well.")] = None,
    train: Annotated[
        str | None, Option(help="Train a model first, with the preset cpu, plain (no extra heads) or gpu. It resumes.")
    ] = None,
    out: OutputDirectory = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Rediscover Othello-GPT's mine/theirs board from black/white labels, and edit it."""
    from shapeprobe.core.errors import unknown
    from shapeprobe.studies.othello.study import run_study
    from shapeprobe.studies.othello.training import PRESETS, train_gpt

    out = _resolve_output_directory(out, "othello", model, data)
    if train is not None:
        if train not in PRESETS:
            raise unknown("preset", train, PRESETS)
        model = str(train_gpt(PRESETS[train], out, seed=seed, device=device, show=True))
    o.emit_result(run_study(model, data, seed, device), out, as_json, examples)


@app.command()
def dialogue(
    model: StudyModel = SMOL,
    out: OutputDirectory = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Test whether a chat model encodes a fact by person, or relative to the current speaker."""
    from shapeprobe.studies.dialogue import run_study

    out = _resolve_output_directory(out, "dialogue")
    o.emit_result(run_study(model, seed, device), out, as_json, examples)


@app.command()
def words(
    model: StudyModel = GPT2,
    out: OutputDirectory = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Write an interactive page on concept arithmetic and its failure cases."""
    from shapeprobe.studies.words import run_study

    out = _resolve_output_directory(out, "words")
    o.emit_result(run_study(model, seed, device), out, as_json, examples)


@app.command()
def causalgym(
    data: Annotated[Path, Option(help="The benchmark's template file, syntaxgym.json.")],
    task: Annotated[list[str] | None, Option(help="A task to run. Repeatable; by default all.")] = None,
    model: StudyModel = PYTHIA,
    out: OutputDirectory = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """CausalGym: the alignment search, a probe and the difference of means, with controls. Resumes if interrupted."""
    from shapeprobe.core.files import unfinished_path
    from shapeprobe.studies.causalgym.study import CHECKPOINT, run_study

    out = _resolve_output_directory(out, "causalgym", data)
    o.emit_result(run_study(data, model, task or (), seed, device, out), out, as_json, examples)
    unfinished_path(out, CHECKPOINT).unlink(missing_ok=True)


@app.command()
def globe(
    out: Annotated[Path, Option(help="The directory for the model and its report.")] = Path("study-globe"),
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Sculpt the world's countries onto a sphere inside a network."""
    from shapeprobe.studies.globe import run_study

    o.emit_result(run_study(out, seed, device), out, as_json, examples)

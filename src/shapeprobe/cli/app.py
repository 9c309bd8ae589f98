"""The ``shapeprobe`` command. Each command imports its heavy libraries only when it runs."""

import gc
import io
import sys
import warnings

import typer

from shapeprobe.cli import (
    analogy,
    audit,
    cache,
    capture,
    compare,
    demo,
    discover,
    explain,
    generate,
    label,
    monitor,
    puzzle,
    scan,
    score,
    sculpt,
    sites,
    steer,
    study,
    track,
)
from shapeprobe.core.errors import InputError
from shapeprobe.core.parallel import may_fork

app = typer.Typer(
    help="Find the shape in which a network holds a concept, and test that it uses it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (
    demo,
    audit,
    capture,
    sites,
    scan,
    explain,
    discover,
    generate,
    label,
    monitor,
    score,
    compare,
    track,
    steer,
    sculpt,
    puzzle,
    analogy,
    cache,
):
    app.command(module.__name__.rpartition(".")[2])(module.command)
app.add_typer(study.app, name="study")


def main() -> None:
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    # Importing torch creates a million long-lived objects; less frequent garbage collection saves most of a second.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    context_token = may_fork.set(True)
    try:
        app()
    except (InputError, OSError) as error:
        print(
            "error:",
            " ".join("".join(c if c.isprintable() else " " for c in str(error)).split()),
            file=sys.stderr,
        )
        sys.exit(2)
    finally:
        may_fork.reset(context_token)

"""The command line. It uses the public API, and the shared wording and patterns."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

import tensorhaul
from tensorhaul._cli import bench, checking, editing, inspecting
from tensorhaul._cli.output import complain

app = typer.Typer(
    help="Look inside, check, compare and convert model checkpoints.\n\n"
    "Exit status: 0 for fine, 1 for different or damaged, 2 for could not run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _guarded(command: Callable[..., int | None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**options: Any) -> None:
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        try:
            status = command(**options) or 0
            sys.stdout.flush()
        except KeyboardInterrupt:
            status = 130
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
            status = 141
        except Exception as error:  # a traceback would exit with 1, which means "different"
            complain("error", error)
            status = 2
        raise typer.Exit(status)

    return run


def _version(asked: bool) -> None:
    if asked:
        print(tensorhaul.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for _command in (
    inspecting.inspect,
    checking.verify,
    checking.diff,
    editing.convert,
    editing.meta,
    bench.bench,
):
    app.command()(_guarded(_command))


def main() -> None:
    app(prog_name="tensorhaul")

"""The command line. A command imports what only it needs when it runs."""

import os
import sys
import warnings
from typing import Any

import click

import tensorhaul
from tensorhaul._cli import bench, convert, diff, inspect, merge, meta, run, steps, verify
from tensorhaul._cli.output import complain
from tensorhaul._common.text.errors import NoMatchWarning


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # not sorted

    def invoke(self, ctx: click.Context) -> Any:
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        warnings.simplefilter("error", NoMatchWarning)  # in a shell, it is nearly always a typo
        try:
            status = super().invoke(ctx) or 0
            sys.stdout.flush()
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            status = 130
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
            status = 141
        except Exception as error:  # a traceback would exit with 1, which means "different"
            complain("error", error)
            status = 2
        ctx.exit(status)


@click.group(
    cls=_Commands,
    commands=[
        inspect.inspect,
        verify.verify,
        diff.diff,
        steps.steps,
        convert.convert,
        merge.merge,
        meta.meta,
        bench.bench,
        run.run,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(tensorhaul.__version__, message="%(version)s", help="Print the version.")
def app() -> None:
    """Look inside, check, compare, convert and merge model checkpoints.

    A SOURCE is a file, a folder, a shard index or a URL; - is standard input.

    Exit status: 0 for fine, 1 for different or damaged, 2 for could not run.
    """


def main() -> None:
    app(prog_name="tensorhaul")

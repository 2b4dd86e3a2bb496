"""`run`."""

import os
import signal
import sys

import click

from tensorhaul._cli.output import complain


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--verbose", is_flag=True, help="Say on standard error which imports are routed.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(verbose: bool, command: tuple[str, ...]) -> int:
    """Run a program with safetensors and fastsafetensors switched to tensorhaul.

    That holds for every Python process that it starts. The exit status is the program's.
    """
    startup = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_integrations", "startup")
    paths = filter(None, [startup, os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    if verbose:
        environment["TENSORHAUL_VERBOSE"] = "1"
    try:
        if sys.platform == "win32":  # which cannot replace a process
            import subprocess

            return subprocess.call(command, env=environment)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        complain("error", OSError(error.errno, error.strerror, command[0]))
        return 127 if isinstance(error, FileNotFoundError) else 126  # as in a shell

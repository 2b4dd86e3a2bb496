"""Runs the command line: in this process, or in a terminal."""

import json
import os
import pty
import subprocess
import sys
import warnings

import pytest
from click.testing import CliRunner

from tensorhaul._cli import app

COMMAND = [sys.executable, "-m", "tensorhaul"]


def run(*arguments, status=0):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def in_terminal(*arguments, columns):
    leader, follower = pty.openpty()
    environment = os.environ | {"COLUMNS": str(columns), "TERM": "xterm", "NO_COLOR": "1"}
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=follower, stderr=follower, env=environment
    ):
        os.close(follower)
        shown = b""
        with open(leader, "rb", buffering=0) as screen, pytest.raises(OSError):
            while True:
                shown += screen.read(65536)
    return shown.decode()

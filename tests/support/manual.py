"""Runs the examples on a page of the manual."""

import os
import re
import sys
from pathlib import Path

from support import run_python

ROOT = Path(__file__).parents[2]
_SHELL = "import subprocess; subprocess.run(['sh', '-ec', {!r}], check=True)"


def run_examples(page, folder, kinds="python|sh"):
    blocks = re.findall(rf"(?ms)^```({kinds})\n(.*?)^```", (ROOT / page).read_text())
    examples = [code if kind == "python" else _SHELL.format(code) for kind, code in blocks]
    if examples:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        environment = os.environ | {"PATH": path}
        run_python("\n".join(examples), prelude="", cwd=folder, env=environment)

"""The manual's examples run, and its links lead somewhere."""

import os
import re
import sys
from pathlib import Path

import pytest

from support import run_python

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))
SHELL = "import subprocess; subprocess.run(['sh', '-ec', {!r}], check=True)"


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_page(page, tmp_path):
    text = page.read_text()
    for link in re.findall(r"\]\(([\w./-]+)[#)]", text):
        assert (page.parent / link).exists(), link
    kinds = "python|sh" if page.name == "recipes.md" else "python"
    blocks = re.findall(rf"(?ms)^```({kinds})\n(.*?)^```", text)
    examples = [code if kind == "python" else SHELL.format(code) for kind, code in blocks]
    if examples:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        run_python("\n".join(examples), prelude="", cwd=tmp_path, env=os.environ | {"PATH": path})

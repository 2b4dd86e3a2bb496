"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from support import run_python

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_page(page, tmp_path):
    text = page.read_text()
    for link in re.findall(r"\]\(([\w./-]+)[#)]", text):
        assert (page.parent / link).exists(), link
    if examples := re.findall(r"(?ms)^```python\n(.*?)^```", text):
        run_python("\n".join(examples), prelude="", cwd=tmp_path)

"""Runs the Python blocks of each page, joined into one module, and checks the links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tracing import need_strace

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8")))


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    if "with record(" in code_of(page):
        need_strace()
    # The last test gives pytest one to count even on a page of plain statements.
    code = code_of(page) + "\n\ndef test_the_page_ran_to_its_end():\n    pass\n"
    (tmp_path / "test_page.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-q", "test_page.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_shell_walk_through_fails_as_shown_and_then_passes(tmp_path):
    need_strace()
    page = (ROOT / "docs/power-cuts.md").read_text(encoding="utf-8")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    broken, mended = (
        subprocess.run(block, shell=True, cwd=tmp_path, env=path, capture_output=True, text=True)
        for block in re.findall(r"(?ms)^```sh\n(.*?)^```", page)
    )
    assert (broken.returncode, mended.returncode) == (1, 0), broken.stderr
    shown = re.findall(r"(?ms)^(Cause 1 .*?)^  \.\.\.", page)[0]
    assert broken.stdout.replace(str(tmp_path), "/srv").startswith(shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []

"""Runs the Python blocks of each page, in order, as one program.

A block is skipped on a stack that lacks what the line before it asks for:
`<!-- needs: estimator -->` or `<!-- needs: no_estimator -->`.
"""

import inspect
import re
import runpy
import subprocess
import sys

import pytest

import estimator_heads as eh
from tests.stacks import HAS_ESTIMATOR, ROOT, child_environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- needs: (\w+) -->\n)?```python\n(.*?)```", re.DOTALL)
AVAILABLE = {"": True, "estimator": HAS_ESTIMATOR, "no_estimator": not HAS_ESTIMATOR}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    blocks = [code for needs, code in BLOCK.findall(page.read_text()) if AVAILABLE[needs]]
    if not blocks:
        pytest.skip("every example needs the other stack")
    program = tmp_path / "page.py"
    program.write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    if "eh.install()" in program.read_text():  # It would change `tf` for the other tests.
        subprocess.run([sys.executable, program], env=child_environment(), check=True)
    else:
        runpy.run_path(str(program), run_name="__main__")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text()))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_reference_is_current_and_complete():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == page, "Run `make reference`."
    names = [name for name in eh.__all__ if not inspect.ismodule(getattr(eh, name))]
    assert [name for name in names if f"| `{name}` |" not in page] == []

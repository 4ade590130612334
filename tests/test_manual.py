"""The README and the tutorial run as they are written, and print what they show."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNNERS = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_a_page_prints_what_it_shows(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"PYTHONPATH": str(ROOT), "COLUMNS": "120"}  # which also leaves out the emulated GPU
    printed, shown = "", []
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if kind in RUNNERS:
            printed = subprocess.check_output([*RUNNERS[kind], block], cwd=tmp_path, env=environment, text=True)
        elif kind == "text":
            shown = [line.removesuffix("…") for line in block.splitlines()]
            assert [line for line in shown if line not in printed] == [], printed
    assert shown


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []

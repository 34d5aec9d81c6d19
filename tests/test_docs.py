"""The examples, and the code in the README and the manual, run as they are written."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CONTRIBUTING.md"]
RUNNABLE = [
    "README.md",
    "docs/tour.md",
    "docs/tiles.md",
    "docs/extending.md",
    "docs/debugging.md",
    "docs/saving.md",
    "docs/derivatives.md",
]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def run_page(page, folder):
    """Yields each block of output that a page shows, and what the code before it printed."""
    text, scope, printed = page.read_text(), {"__name__": "page"}, ""
    # The page's code, on the page's own line numbers, so that reports can quote it.
    lines = [""] * (text.count("\n") + 1)
    blocks = [(block, text.count("\n", 0, block.start(2))) for block in BLOCK.finditer(text)]
    for block, first in blocks:
        if block[1] == "python":
            lines[first : first + block[2].count("\n")] = block[2].splitlines()
    (file := folder / f"{page.stem}.py").write_text("\n".join(lines))
    for block, first in blocks:
        if block[1] == "python":
            with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile("\n" * first + block[2], file, "exec"), scope)
            printed = output.getvalue()
        elif block[1] == "text":
            yield block, printed


@pytest.mark.parametrize("page", RUNNABLE)
def test_a_pages_code_runs_and_prints_what_is_shown(page, tmp_path):
    assert "```python" in (ROOT / page).read_text()
    for block, printed in run_page(ROOT / page, tmp_path):
        assert printed == block[2]


def test_the_readmes_commands_are_make_targets():
    commands = [
        line for kind, code in BLOCK.findall(PAGES[0].read_text()) if kind == "sh" for line in code.splitlines()
    ]
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert commands and all(line.split()[0] == "make" and line.split()[1] in targets for line in commands)


@pytest.mark.parametrize(
    ("name", "shows"),
    [
        ("custom_lowering", "Every stage is right"),
        ("fusion_policy", "has a reduction already"),
        ("ablation", "neither"),
    ],
)
def test_an_example_runs(name, shows, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert shows in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor

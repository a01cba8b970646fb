"""In the README and the docs, Python blocks run, train.py commands are valid and links lead somewhere."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from maskconv.config.compose import compose, expand_sweep

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), vars(module))


COMMANDS = sorted(
    {
        match
        for page in PAGES
        for block in blocks(page, "sh")
        for match in re.findall(r"(?:train\.py|maskconv train) ([^#\n]*)", block.replace("\\\n", " "))
    }
)


@pytest.mark.parametrize("command", COMMANDS)
def test_training_commands_are_valid(command):
    overrides = [word for word in shlex.split(command) if not word.startswith("-")]
    assert all(compose(job).epochs for job in expand_sweep(overrides))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[page].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []

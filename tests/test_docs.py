"""In the README and the docs, code runs, links lead somewhere and the index is complete."""

import pkgutil
import re
import shlex
import sys
import types
from pathlib import Path

import pytest

import maskconv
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
    assert all(compose(job).seeds for job in expand_sweep(overrides))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[page].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_to_sections_find_them(page):
    path = PAGES[page]
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", path.read_text(encoding="utf-8"))
    assert [(file, name) for file, name in links if name not in anchors(path.parent / (file or page))] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\(docs/(.*?)\)", PAGES["README.md"].read_text(encoding="utf-8"), re.MULTILINE)
    assert {"README.md", *listed} == set(PAGES)


def test_the_index_has_exactly_the_public_names():
    index = PAGES["architecture.md"].read_text(encoding="utf-8").partition("| Page | Names |")[2]
    names = re.findall(r"`(.*?)`", index)
    public = [name for name, value in vars(maskconv).items() if not isinstance(value, types.ModuleType)]
    assert sorted(name for name in names if "." not in name) == sorted(name for name in public if name[0] != "_")
    assert all(callable(pkgutil.resolve_name(name)) for name in names if "." in name)


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`([\w/]+\.(?:py|yaml))`", PAGES["architecture.md"].read_text(encoding="utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "maskconv" / path).exists()] == []


def test_the_docs_name_exactly_the_scripts_that_can_be_run():
    text = " ".join(path.read_text(encoding="utf-8") for path in PAGES.values())
    named = {name.removesuffix(".py").replace(".", "/") for name in re.findall(r"\bscripts(?:[./]\w+)+", text)}
    scripts = [path for path in ROOT.glob("scripts/**/*.py") if '"__main__"' in path.read_text(encoding="utf-8")]
    assert named == {path.relative_to(ROOT).with_suffix("").as_posix() for path in scripts}

"""Imports point one way."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "maskconv"
LIBRARY = ["utils", "kernels", "conv", "masks", "surgery", "compression", "deploy", "fusion", "checks"]
APPLICATION = ["config", "machine", "data", "models", "runs", "training", "comparison", "export", "evaluation"]
APPLICATION += ["optimization", "cli"]
ORDER = LIBRARY + APPLICATION


def imported_by(package):
    """Every dotted name that the package imports, inside functions too."""
    names = set()
    for path in (PACKAGE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def starting_with(names, prefixes):
    return sorted(name for name in names if f"{name}.".startswith(tuple(f"{prefix}." for prefix in prefixes)))


def test_every_package_has_a_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ORDER)


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_those_before_it(package):
    forbidden = ORDER[ORDER.index(package) + 1 :]
    assert starting_with(imported_by(package), [f"maskconv.{name}" for name in forbidden]) == []


@pytest.mark.parametrize("package", LIBRARY)
def test_the_library_knows_none_of_the_applications_dependencies(package):
    assert starting_with(imported_by(package), ["hydra", "omegaconf", "torchvision", "tensorboard", "tqdm"]) == []


def test_one_file_names_the_private_parts_of_torch():
    found = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            else:
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if any(re.match(r"(torch|nn|F)(\.\w+)*\._(?!_)", name) for name in names):
                found.add(path.relative_to(PACKAGE).as_posix())
    assert found == {"utils/private.py"}

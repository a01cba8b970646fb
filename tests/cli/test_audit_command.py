import sys

import pytest

from maskconv.cli import main

SOURCE = """
import torch.nn.functional as F
from {helper} import multiply

def sound(input, weight, bias=None, mask=None):
    return F.conv2d(input, multiply(weight, mask), bias)

def biased(input, weight, bias=None, mask=None):
    return F.conv2d(input, multiply(weight, mask))

if __name__ == "__main__":
    raise SystemExit(9)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder, helper in (("my code", "audit_helper"), ("audit_package", ".audit_helper")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "audit_helper.py").write_text("multiply = lambda w, m: w if m is None else w * m")
        (tmp_path / folder / "conv.py").write_text(SOURCE.format(helper=helper), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "audit_package" / "__init__.py").touch()
    (tmp_path / "broken.py").write_text("\n1 / 0")
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    yield
    for name in [name for name in sys.modules if name.startswith(("audit_helper", "audit_package"))]:
        del sys.modules[name]


@pytest.mark.parametrize("source", ["my code/conv.py", "audit_package/conv.py", "audit_package.conv"])
def test_a_sound_function(source, capsys):
    assert main(["audit", f"{source}:sound"]) == 0
    assert "Audit of sound: OK" in capsys.readouterr().out


def test_a_fault_exits_with_3(capsys):
    assert main(["audit", "my code/conv.py:biased"]) == 3
    assert "bias is ignored" in capsys.readouterr().out
    assert main(["audit", "my code/conv.py:biased", "--unsupported", "bias,float64"]) == 0
    assert "Not checked: bias, float64" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my code/conv.py"], "my_file.py:name"),
        (["absent.py:f"], "absent.py is not a file"),
        (["absent:f"], "No module named 'absent'"),
        (["my code/conv.py:sond"], "It defines: sound, biased"),
        (["my code/conv.py:F"], "function or a layer class"),
        (["broken.py:f"], "at line 2 with ZeroDivisionError"),
        (["script.py:f"], "exits when imported"),
        (["my code/conv.py:sound", "--unsupported", "grups"], "Choose from"),
        (["my code/conv.py:sound", "--device", "abacus"], "--device abacus"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["audit", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_reference(capsys):
    assert main(["audit", "my code/conv.py:biased", "--reference", "my code/conv.py:biased"]) == 0
    assert main(["audit", "my code/conv.py:sound", "--reference", "differences"]) == 0
    assert "against finite differences" in capsys.readouterr().out
    assert main(["audit", "my code/conv.py:biased", "--reference", "my code/conv.py:sound"]) == 3
    assert "when: only with a bias" in capsys.readouterr().out

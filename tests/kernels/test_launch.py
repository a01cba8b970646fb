"""Compiling routines, and their cache on disk."""

import importlib
import sys

import pytest
import torch

HELPER = """
from maskconv.kernels.cpu.launch import helper

@helper
def answer():
    return {}
"""
ROUTINE = """
import numpy as np
from cached_helper import answer
from maskconv.kernels.cpu.launch import routine
from maskconv.kernels.cpu.simd import pointer

@routine("")
def write(job):
    pointer(job.counters, np.int64)[0] = answer()
"""


def test_the_cache_follows_a_helper_in_another_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "cached_routine.py").write_text(ROUTINE)
    for answer, hits in [(1, 0), (1, 1), (2, 0)]:
        (tmp_path / "cached_helper.py").write_text(HELPER.format(answer))
        try:
            write = importlib.import_module("cached_routine").write
            assert write(torch.float32, 1)[0] == answer
            assert write._compiled[torch.float32][0].cache_hits == hits
        finally:
            del sys.modules["cached_routine"], sys.modules["cached_helper"]


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_cache_is_compiled_again(tmp_path, monkeypatch, files, kept):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cached_routine.py").write_text(ROUTINE)
    (tmp_path / "cached_helper.py").write_text(HELPER.format(7))
    for is_damaged, hits in [(False, 0), (True, 0), (False, 1)]:
        for path in tmp_path.glob(f"*/{files}") if is_damaged else ():
            path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
        try:
            write = importlib.import_module("cached_routine").write
            assert write(torch.float32, 1)[0] == 7
            assert write._compiled[torch.float32][0].cache_hits == hits
        finally:
            del sys.modules["cached_routine"], sys.modules["cached_helper"]

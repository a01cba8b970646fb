"""Changing whole models: convert, prune, restore, shrink and summarise."""

from maskconv.surgery.compact import load_compact, save_compact
from maskconv.surgery.convert import convert, restore
from maskconv.surgery.prune import prune
from maskconv.surgery.shrink import NothingToShrink, shrink
from maskconv.surgery.shrink.loading import load_shrunk, load_shrunk_pretrained
from maskconv.surgery.summary import LayerSummary, Summary, summary

__all__ = [
    "LayerSummary",
    "NothingToShrink",
    "Summary",
    "convert",
    "load_compact",
    "load_shrunk",
    "load_shrunk_pretrained",
    "prune",
    "restore",
    "save_compact",
    "shrink",
    "summary",
]

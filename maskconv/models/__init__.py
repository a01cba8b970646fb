"""The networks that train.py builds, and their starting weights."""

from maskconv.models.build import STEMS, build_model, check_model, has_stems
from maskconv.models.sources import resolve_weights

__all__ = ["STEMS", "build_model", "check_model", "has_stems", "resolve_weights"]

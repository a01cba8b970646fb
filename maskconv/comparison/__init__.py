"""Judging finished runs against their baselines, and saying why one fell behind."""

from maskconv.comparison.discovery import find_results
from maskconv.comparison.judgement import compare
from maskconv.comparison.model import Comparison, Row, Study
from maskconv.comparison.own_results import save_result

__all__ = ["Comparison", "Row", "Study", "compare", "find_results", "save_result"]

"""The gradient audit, the lock-step twin and the accuracy verdict."""

from maskconv.checks.accuracy import Verdict, verdict
from maskconv.checks.auditing import audit
from maskconv.checks.capturing import CapturedCall, capture
from maskconv.checks.report import Finding, Report
from maskconv.checks.twinning import twin

__all__ = ["CapturedCall", "Finding", "Report", "Verdict", "audit", "capture", "twin", "verdict"]

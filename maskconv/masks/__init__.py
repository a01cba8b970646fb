"""Choosing masks: scores, budgets, patterns, schedules and mask files."""

from maskconv.masks.budgets import BUDGETS
from maskconv.masks.files import load_masks, save_masks
from maskconv.masks.layers import get_masks, set_masks
from maskconv.masks.make import MaskWarning, make_masks
from maskconv.masks.patterns import PATTERNS, CoupledChannels
from maskconv.masks.schedules import (
    SCHEDULES,
    ACDCSchedule,
    FeatherSchedule,
    FixedSchedule,
    GradualSchedule,
    GraNetSchedule,
    LotterySchedule,
    RigLSchedule,
    Schedule,
    SETSchedule,
    ST3Schedule,
    check_method,
    make_schedule,
)
from maskconv.masks.scores import SCORES

__all__ = [
    "BUDGETS",
    "PATTERNS",
    "SCHEDULES",
    "SCORES",
    "ACDCSchedule",
    "CoupledChannels",
    "FeatherSchedule",
    "FixedSchedule",
    "GraNetSchedule",
    "GradualSchedule",
    "LotterySchedule",
    "MaskWarning",
    "RigLSchedule",
    "SETSchedule",
    "ST3Schedule",
    "Schedule",
    "check_method",
    "get_masks",
    "load_masks",
    "make_masks",
    "make_schedule",
    "save_masks",
    "set_masks",
]

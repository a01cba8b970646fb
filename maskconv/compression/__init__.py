"""Pruning a trained model from a few batches: recalibration, repair and sensitivity."""

from maskconv.compression.pruning import compress
from maskconv.compression.recalibration import recalibrate
from maskconv.compression.sensitivities import Sensitivity, sensitivity

__all__ = ["Sensitivity", "compress", "recalibrate", "sensitivity"]

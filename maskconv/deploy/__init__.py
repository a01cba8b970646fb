"""From a trained model to a checked file for an inference runtime."""

from maskconv.deploy.exporting import export_onnx
from maskconv.deploy.loss import Loss, estimate_loss
from maskconv.deploy.optimizing import optimize
from maskconv.deploy.outcome import Candidate, Optimized
from maskconv.deploy.runtimes import OnnxModel

__all__ = ["Candidate", "Loss", "OnnxModel", "Optimized", "estimate_loss", "export_onnx", "optimize"]

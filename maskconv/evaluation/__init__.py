"""Using a trained model, from whichever file holds it: its accuracy, and its labels for images."""

from maskconv.evaluation.accuracy import Accuracy, evaluate
from maskconv.evaluation.classifier import Classifier, open_classifier
from maskconv.evaluation.prediction import Prediction, Unreadable, find_images, predict

__all__ = [
    "Accuracy",
    "Classifier",
    "Prediction",
    "Unreadable",
    "evaluate",
    "find_images",
    "open_classifier",
    "predict",
]

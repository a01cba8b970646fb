"""Data sets, decoded into uint8 tensors that fit on the device."""

from maskconv.data.dataset import Dataset, Split
from maskconv.data.load import DATASETS, load_dataset

__all__ = ["DATASETS", "Dataset", "Split", "load_dataset"]

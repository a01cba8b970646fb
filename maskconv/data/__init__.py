"""Data sets, decoded into tensors that fit on the device or streamed, and their batches."""

from maskconv.data.dataset import Dataset, Split
from maskconv.data.load import DATASETS, load_data, load_dataset
from maskconv.data.preprocessing import Preprocessing

__all__ = ["DATASETS", "Dataset", "Preprocessing", "Split", "load_data", "load_dataset"]

"""CIFAR as Hugging Face keeps it: Parquet files of PNG images, read into what the official archives give."""

import io
import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from maskconv.data.dataset import Dataset, Split, make_dataset
from maskconv.data.sources.cifar import Cifar, checked_split
from maskconv.utils.errors import UserError, first_line

# Names are part of the fingerprint, and Hugging Face's differ from the archives': it has "cra" for "crab".
CLASS_NAMES = {
    "cifar10": "airplane automobile bird cat deer dog frog horse ship truck",
    "cifar100": """
        apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can
        castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin
        elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard
        lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear
        pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark
        shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone
        television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
    """,
}
# The first labels of CIFAR-10's data_batch_1 to data_batch_5.
BATCH_OPENINGS = [[6, 9, 9, 4], [1, 6, 6, 8], [8, 5, 0, 6], [0, 6, 0, 2], [1, 8, 5, 1]]


def parquet_files(folder: Path, split: str) -> list[Path]:
    """`train.parquet`, or its shards, such as `train-00000-of-00001.parquet`."""
    name = re.compile(rf"{split}(-\d+-of-[\w-]+)?\.parquet", re.IGNORECASE)
    return sorted(path for path in folder.iterdir() if name.fullmatch(path.name))


def read_parquet(cifar: Cifar, train: list[Path], test: list[Path]) -> Dataset:
    classes = CLASS_NAMES[cifar.name].split()
    return make_dataset(cifar.name, _in_archive_order(_read(cifar, train)), _read(cifar, test), classes)


def _read(cifar: Cifar, files: list[Path]) -> Split:
    from pyarrow.parquet import read_table  # slow to import, and needed only until the cache is written

    try:
        rows = read_table(files, columns=["img", cifar.hub.label_column]).to_pydict()
        images = np.stack([np.asarray(Image.open(io.BytesIO(cell["bytes"])).convert("RGB")) for cell in rows["img"]])
        pixels = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        return checked_split(cifar, pixels, np.array(rows[cifar.hub.label_column]))
    except Exception as error:  # Arrow and each of Pillow's decoders have their own errors.
        raise UserError(
            f"{', '.join(map(str, files))} is not Parquet with {cifar.name}'s columns img and {cifar.hub.label_column} "
            f"({first_line(error)}). Choose the matching data=..., or download it again from uoft-cs/{cifar.name}."
        ) from error


def _in_archive_order(train: Split) -> Split:
    """Put CIFAR-10's five batches in the order of their numbers, however a copy has strung them together."""
    batches = torch.arange(len(train)).tensor_split(len(BATCH_OPENINGS))
    openings = [train.labels[batch[:4]].tolist() for batch in batches]
    if sorted(openings) != sorted(BATCH_OPENINGS):
        return train
    order = torch.cat([batches[openings.index(opening)] for opening in BATCH_OPENINGS])
    return Split(train.images[order], train.labels[order])

"""CIFAR: finding or fetching a copy, which may be an official archive, Parquet files or class folders."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torchvision.datasets import CIFAR10, CIFAR100
from torchvision.datasets.utils import check_integrity, download_url

from maskconv.data.cache import cache_folder, sole_writer
from maskconv.data.dataset import Dataset, Request, make_dataset
from maskconv.data.decoding.splits import cached, decode
from maskconv.data.sources import archives, folders, parquet
from maskconv.data.sources.base import Listing
from maskconv.data.sources.layouts import splits_of
from maskconv.utils.errors import UserError, first_line

log = logging.getLogger(__name__)

IMAGE_SIZE = 32
SPLIT_SIZES = (50_000, 10_000)
SHARDS = ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet")
# The first labels of CIFAR-10's data_batch_1 to data_batch_5.
BATCH_OPENINGS = [[6, 9, 9, 4], [1, 6, 6, 8], [8, 5, 0, 6], [0, 6, 0, 2], [1, 8, 5, 1]]


@dataclass(frozen=True)
class Cifar:
    """`revision`, `hub_folder` and the SHA-256 `checksums` of `SHARDS` are of Hugging Face's `uoft-cs/<name>`."""

    name: str
    official: type[CIFAR10]
    url: str
    md5: str
    revision: str
    hub_folder: str
    checksums: tuple[str, str]
    names: str  # They are part of the fingerprint, and Hugging Face's differ from the archives': "cra" for "crab".

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.names.split())


CIFARS = {
    "cifar100": Cifar(
        *("cifar100", CIFAR100, CIFAR100.url, CIFAR100.tgz_md5, "aadb3af77e9048adbea6b47c21a81e47dd092ae5", "cifar100"),
        checksums=(
            "694865d6b990e234804f01268586c41e88bcbbb75e20858432c05ad4081aca23",
            "98776c529bb146a9c791229df74a5cf076be9b43d82dbbd334b6a7788d73dc68",
        ),
        names="""apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel
        can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin
        elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard
        lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear
        pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark
        shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone
        television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm""",
    ),
    "cifar10": Cifar(
        *("cifar10", CIFAR10, CIFAR10.url, CIFAR10.tgz_md5, "0b2714987fa478483af9968de7c934580d0bb9a2", "plain_text"),
        checksums=(
            "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
            "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
        ),
        names="airplane automobile bird cat deer dog frog horse ship truck",
    ),
}


def load_cifar(cifar: Cifar, path: Path | None, setting: str) -> Dataset:
    path = path or _fetch(cifar).resolve()
    if not path.exists() or (whole := _find(cifar, path)) is None:
        raise UserError(
            f"{setting} is {path}, which {f'holds no {cifar.name}' if path.exists() else 'does not exist'}. "
            f"Give {cifar.official.filename}, packed or unpacked, its Parquet files, or a folder that holds train/ and "
            "test/ or val/, each with a folder for each class. Unset it to download the data."
        )
    if (sizes := (len(whole.train), len(whole.test))) != SPLIT_SIZES:
        log.warning("This copy has %d training and %d test images, not %d and %d.", *sizes, *SPLIT_SIZES)
    return whole


def _find(cifar: Cifar, path: Path) -> Dataset | None:
    key, count = f"{cifar.name} {path}", len(cifar.classes)
    if path.is_file():
        if path.suffix.lower() == ".parquet":
            return _from_parquet(cifar, path.parent)
        return cached(key, [path], lambda: archives.read(cifar.official, count, path, [path]))
    # What bears the data set's own name comes before a train/ folder, which could be any data set's.
    unpacked = cifar.official.base_folder, cifar.official.base_folder.replace("python", "binary").replace("py", "bin")
    packed = [f"cifar-{count}-{version}.tar{suffix}" for version in ("python", "binary") for suffix in (".gz", "")]
    for name in (*unpacked, *packed, cifar.name, f"cifar-{count}", cifar.hub_folder):
        if (inner := folders.child(path, name)) and (dataset := _find(cifar, inner)):
            return dataset
    if files := archives.unpacked_files(cifar.official, path):
        return cached(key, files, lambda: archives.read(cifar.official, count, path, files))
    if (train := folders.subfolder(path, "train")) is None:
        return _from_parquet(cifar, path)
    return _from_listing(cifar, path, folders.scan(train, folders.test_folder(path)))


def _from_parquet(cifar: Cifar, folder: Path) -> Dataset | None:
    if not (splits := parquet.find_shards(folder, training=False, depth=0)):
        return None
    column = "fine_label" if cifar.official is CIFAR100 else "label"
    return _from_listing(cifar, folder, parquet.list_shards(splits, True, (column, list(cifar.classes))))


def _from_listing(cifar: Cifar, path: Path, listing: Listing) -> Dataset:
    if listing.test is None:
        raise UserError(f"{path} lacks a split. It needs train/ and test/ or val/, or {' and '.join(SHARDS)}.")
    if len(listing.classes) != len(cifar.classes):
        raise UserError(
            f"{path} has {len(listing.classes)} classes, but {cifar.name} has {len(cifar.classes)}. "
            f"Use data=folder for these images, or set data.root to a copy of {cifar.name}."
        )

    def make() -> Dataset:
        train, test = decode(*splits_of(listing, Request(IMAGE_SIZE)))[0]
        # CIFAR-10's five batches get the order of their numbers, however a copy has strung them together.
        batches = torch.arange(len(train)).tensor_split(len(BATCH_OPENINGS))
        if sorted(openings := [train.labels[batch[:4]].tolist() for batch in batches]) == sorted(BATCH_OPENINGS):
            train = train.take(torch.cat([batches[openings.index(opening)] for opening in BATCH_OPENINGS]))
        return make_dataset(cifar.name, train, test, listing.classes)

    return cached(f"{cifar.name} {path}", listing.files, make)


def _fetch(cifar: Cifar) -> Path:
    """A copy in the cache: the folder of Hugging Face's Parquet files or, failing that, the university's archive."""
    folder, archive = cache_folder() / f"{cifar.name}-parquet", cache_folder() / cifar.official.filename
    with sole_writer(folder):
        if check_integrity(archive, cifar.md5):
            return archive
        try:
            for name, checksum in zip(SHARDS, cifar.checksums, strict=True):
                _download_from_hub(cifar, folder / name, checksum)
            return folder
        except Exception as error:  # The clients' errors have no common base.
            log.info("Hugging Face gave no %s (%s). Trying %s.", cifar.name, reason := first_line(error), cifar.url)
        try:
            download_url(cifar.url, archive.parent, archive.name, cifar.md5)
            return archive
        except Exception as error:
            raise UserError(
                f"Could not download {cifar.name} into {archive.parent} (MASKCONV_CACHE), from Hugging Face ({reason}) "
                f"or from {cifar.url} ({first_line(error)}). Point at a copy with data.root=PATH or MASKCONV_DATA, or "
                "run experiment=demo, which needs no data."
            ) from error


def _download_from_hub(cifar: Cifar, path: Path, checksum: str) -> None:
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == checksum:
        return
    from huggingface_hub import hf_hub_download  # slow to import

    log.info("Downloading %s from Hugging Face.", path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        place = f"uoft-cs/{cifar.name}", f"{cifar.hub_folder}/{path.name}"
        file = Path(hf_hub_download(*place, repo_type="dataset", revision=cifar.revision, local_dir=scratch))
        if hashlib.sha256(file.read_bytes()).hexdigest() != checksum:
            raise ValueError(f"{path.name} has the wrong SHA-256")
        file.replace(path)

"""A run's identity. The pinned names and keys are those of the first release (commit 8f62922), and never change."""

from dataclasses import is_dataclass, replace

import pytest
import torch

from maskconv.config.compose import compose
from maskconv.config.schema import AugmentConfig, config_fields, later_keys
from maskconv.data import Dataset, Split
from maskconv.machine.hardware import Hardware
from maskconv.runs import identity as runs

RELEASED_KEYS = """
    epochs batch_size label_smoothing seeds device precision kernel compile cuda_graphs baseline reference
    twin_steps strict output mask.name mask.sparsity mask.score mask.budget mask.pattern mask.schedule mask.layers
    mask.exclude mask.linear mask.path mask.score_batches mask.iterations mask.tolerance mask.start mask.end
    mask.every mask.drop mask.rounds mask.rewind mask.rewind_to mask.transform mask.quadratic model.name model.stem
    model.weights data.name data.root data.train_limit data.test_limit data.image_size data.resize augment.crop
    augment.flip augment.cutout optimizer.name optimizer.lr optimizer.momentum optimizer.weight_decay
    optimizer.schedule optimizer.warmup
"""
# The folder of each command's last arm.
RELEASED_FOLDERS = {
    "data=cifar10": "cifar10-resnet50-magnitude_50-seed0-668c0ada",
    "data=cifar100": "cifar100-resnet50-magnitude_50-seed0-ae46884f",
    "data=folder": "folder-resnet50-magnitude_50-seed0-9a65c12b",
    "data=synthetic": "synthetic-resnet50-magnitude_50-seed0-bd1e3400",
    "experiment=cpu": "cifar100-resnet50-magnitude_50-seed0-b8615914",
    "experiment=demo": "synthetic-resnet50-magnitude_50-seed0-1ac970b8",
    "experiment=small": "cifar100-resnet20-magnitude_50-seed0-8c71e583",
    "mask=binaryconnect": "cifar100-resnet50-binaryconnect-seed0-4ee44f90",
    "mask=channel_50 mask.score=magnitude": "cifar100-resnet50-channel_50-seed0-293e6306",
    "mask=erk_90": "cifar100-resnet50-erk_90-seed0-1038e45a",
    "mask=file": "cifar100-resnet50-file-seed0-1e3bc5ed",
    "mask=gradual_90": "cifar100-resnet50-gradual_90-seed0-f24bd1f5",
    "mask=grasp_90": "cifar100-resnet50-grasp_90-seed0-93a58db6",
    "mask=lamp_90": "cifar100-resnet50-lamp_90-seed0-863d6913",
    "mask=lottery_90": "cifar100-resnet50-lottery_90-seed0-734acab1",
    "mask=magnitude_50": "cifar100-resnet50-magnitude_50-seed0-ae46884f",
    "mask=magnitude_80": "cifar100-resnet50-magnitude_80-seed0-daea5486",
    "mask=magnitude_90": "cifar100-resnet50-magnitude_90-seed0-6d4f92b2",
    "mask=nm_2_4": "cifar100-resnet50-nm_2_4-seed0-d6d95122",
    "mask=none": "cifar100-resnet50-none-seed0-d85149c0",
    "mask=quadratic": "cifar100-resnet50-quadratic-seed0-7b0fcba1",
    "mask=random_50": "cifar100-resnet50-random_50-seed0-f2ead41e",
    "mask=random_90": "cifar100-resnet50-random_90-seed0-e27d0688",
    "mask=rigl_90": "cifar100-resnet50-rigl_90-seed0-30fcd459",
    "mask=set_90": "cifar100-resnet50-set_90-seed0-af84f14e",
    "mask=snip_90": "cifar100-resnet50-snip_90-seed0-d2875d1c",
    "mask=stock": "cifar100-resnet50-stock-seed0-a6f28522",
    "mask=synflow_90": "cifar100-resnet50-synflow_90-seed0-fe9ef3b0",
    "mask=uniform_90": "cifar100-resnet50-uniform_90-seed0-ffd24913",
    "model=resnet18": "cifar100-resnet18-magnitude_50-seed0-8375c95e",
    "model=resnet20": "cifar100-resnet20-magnitude_50-seed0-15ed87e4",
    "model=resnet32": "cifar100-resnet32-magnitude_50-seed0-4b10935f",
    "model=resnet34": "cifar100-resnet34-magnitude_50-seed0-ea544973",
    "model=resnet50": "cifar100-resnet50-magnitude_50-seed0-ae46884f",
    "model=resnet56": "cifar100-resnet56-magnitude_50-seed0-75ed598f",
    "optimizer=adamw": "cifar100-resnet50-magnitude_50-seed0-8e63995d",
    "optimizer=sgd": "cifar100-resnet50-magnitude_50-seed0-ae46884f",
    "reference=true": "cifar100-resnet50-magnitude_50-reference-seed0-46fe7bbf",
    "+mask.layers={conv1:0,layer4.*:0.9}": "cifar100-resnet50-magnitude_50-seed0-6e0d8bbf",
    "seeds=[7] kernel=sparse compile=true": "cifar100-resnet50-magnitude_50-seed7-17df70a1",
}
SPLIT = Split(torch.zeros(4, 3, 8, 8, dtype=torch.uint8), torch.tensor([0, 1, 1, 1]))
DATASET = Dataset("synthetic", SPLIT, SPLIT, ("a", "b"), (0.5,) * 3, (0.5,) * 3, "0123456789abcdef")
CPU = Hardware(torch.device("cpu"))


def names(config, hardware=CPU, processes=1):
    return [run.folder.name for run in runs.plan_runs(config, DATASET, hardware, processes)]


@pytest.mark.parametrize(("command", "folder"), RELEASED_FOLDERS.items())
def test_released_runs_keep_their_folders(command, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "resolve_weights", lambda *_: "fedcba9876543210")
    (tmp_path / "masks.pt").write_bytes(b"masks")
    path = [f"mask.path={tmp_path / 'masks.pt'}"] if command == "mask=file" else []
    (tmp_path / folder).mkdir()
    assert names(compose([*command.split(), *path, f"output={tmp_path}"]))[-1] == folder


def test_released_runs_on_several_gpus_keep_their_folders():
    assert names(compose([]), Hardware(torch.device("cuda"), torch.bfloat16), 2) == [
        "cifar100-resnet50-stock-seed0-43268a00",
        "cifar100-resnet50-magnitude_50-seed0-80c7c7b2",
    ]


def test_each_key_is_released_or_declares_what_the_release_did():
    keys = {key for key, item in config_fields() if not is_dataclass(item.type)}
    advice = "In config/schema.py, give each new field (and no released one) the default that acts as the release did."
    assert keys - later_keys().keys() == set(RELEASED_KEYS.split()), advice


def test_a_later_key_counts_once_it_is_changed():
    config = compose([])
    assert names(replace(config, augment=AugmentConfig(4, True, 8))) == names(config)
    changed = [name for key in ("mixup", "cutmix") for name in names(compose([f"augment.{key}=0.2"]))]
    assert len({*changed, *names(config)}) == 6


def test_chance_is_the_share_of_the_commonest_class():
    recipe = runs.plan_runs(compose([]), DATASET, CPU, 1)[0].recipe
    assert (recipe["data.chance"], recipe["data.test_images"]) == (75, 4)


@pytest.mark.parametrize(
    ("command", "stock", "masked"),
    [
        ("mask=gradual_90", "", ""),
        ("mask=gradual_90 mask.sparsity=0.8 mask.tolerance=2 twin_steps=0", "", "-sparsity_0.8"),
        ("experiment=small optimizer.lr=0.5 mask.pattern=2:4", "-small-lr_0.5", "-small-pattern_2_4-lr_0.5"),
        ("experiment=demo", "-demo", "-demo"),
        ("optimizer=adamw kernel=dense", "-optimizer_adamw", "-optimizer_adamw-kernel_dense"),
        ("model.arguments={groups:2,norm:a/b}", "-groups_2-norm_a_b", "-groups_2-norm_a_b"),
    ],
)
def test_a_folder_names_the_overrides_that_affect_its_run(command, stock, masked):
    assert [name.partition("-seed0")[2][:-9] for name in names(compose(command.split()))] == [stock, masked]


def test_a_folder_is_found_whatever_overrides_it_names_and_its_name_fits(tmp_path):
    arguments = ",".join(f"argument{number}:{number}" for number in range(40))
    config = compose([f"model.arguments={{{arguments}}}", f"output={tmp_path}"])
    name = names(config)[0]
    assert len(name.encode()) < 255
    renamed = tmp_path / f"cifar100-resnet50-stock-seed0-other-{name[-8:]}"
    renamed.mkdir()
    assert names(config)[0] == renamed.name

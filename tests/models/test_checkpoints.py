"""`model.weights` and `load_masks` read the same checkpoints, as other tools save them."""

import argparse
import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.ao.pruning import FakeSparsity
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import maskconv
from maskconv.models import build_model
from maskconv.models.weights import load_weights
from maskconv.utils.errors import UserError

ARGUMENTS = argparse.Namespace(model="network", output=Path("out"), device=torch.device("cpu"))


def network():
    layers = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "next": nn.Conv2d(8, 8, 3), "fc": nn.Linear(8, 4)}
    return nn.ModuleDict(layers)


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def lightning(model, path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, settings, output):
            super().__init__()
            self.save_hyperparameters()
            self.model, self.loss = model, nn.CrossEntropyLoss(torch.ones(4))

    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=path.parent)
    trainer.strategy.connect(Task(OmegaConf.create({"lr": 0.1, "sizes": [1, 2]}), Path("out")))
    trainer.save_checkpoint(path, weights_only=False)


def timm(model, path):
    from timm.utils import CheckpointSaver

    optimizer = torch.optim.SGD(model.parameters())
    CheckpointSaver(model, optimizer, ARGUMENTS, network(), checkpoint_dir=path.parent).save_checkpoint(0, 1.0)
    (path.parent / "last.pth.tar").rename(path)


class HistoryBuffer:
    """Like mmengine's, it stores arrays and its own methods."""

    def __init__(self):
        self.values, self.statistics = np.array([]), {"mean": HistoryBuffer.mean}

    def mean(self):
        pass


def mmengine(model, path):
    state = {("head." if key.startswith("fc") else "backbone.") + key: v for key, v in model.state_dict().items()}
    state["data_preprocessor.mean"] = torch.ones(3, 1, 1)
    torch.save({"state_dict": state, "message_hub": {"log_scalars": {"loss": HistoryBuffer()}}}, path)


def torchvision(model, path):
    average = AveragedModel(network())
    torch.save({"model_ema": average.state_dict(), "model": model.state_dict(), "args": ARGUMENTS}, path)


def averaged(model, path):
    torch.save(AveragedModel(model).state_dict(), path)


def under_an_own_key(model, path):
    torch.save({"student": under("module.", model.state_dict()), "best": torch.tensor(0.5)}, path)


def numpy(model, path):
    with path.open("wb") as file:
        np.savez(file, **{key: value.numpy() for key, value in model.state_dict().items()})


def sparse(model, path):
    torch.save({key: v.to_sparse() if v.dim() > 1 else v for key, v in model.state_dict().items()}, path)


def torch_prune(model, path):
    model = copy.deepcopy(model)
    for layer in (model.conv, model.next, model.fc):
        prune.custom_from_mask(layer, "weight", layer.weight != 0)
        layer.weight_orig.detach().masked_fill_(layer.weight_mask == 0, 7)
    prune.identity(model.conv, "bias")
    torch.save({"state_dict": under("net._orig_mod.", model.state_dict())}, path)


def torch_ao(model, path):
    model = copy.deepcopy(model)
    mask = model.next.weight != 0
    model.next.weight.detach().masked_fill_(~mask, 7)
    parametrize.register_parametrization(model.next, "weight", FakeSparsity(mask))
    torch.save(model.state_dict() | {"next.parametrizations.weight.0.mask": mask}, path)


@pytest.mark.parametrize(
    "save", [lightning, timm, mmengine, torchvision, averaged, under_an_own_key, numpy, sparse, torch_prune, torch_ao]
)
def test_both_read_it(tmp_path, save):
    pruned = maskconv.prune(maskconv.convert(network(), linear=True), 0.5, budget="uniform")
    masks, model = maskconv.get_masks(pruned), maskconv.restore(pruned)
    save(model, path := tmp_path / "checkpoint")
    load_weights(loaded := network(), "network", str(path))
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_close(maskconv.load_masks(path, maskconv.convert(network(), linear=True)), masks)


def test_the_model_may_be_the_wrapped_side(tmp_path):
    torch.save(state := network().state_dict(), tmp_path / "bare.pt")
    load_weights(model := nn.ModuleDict({"net": network()}), "wrapper", str(tmp_path / "bare.pt"))
    assert_close(model.net.state_dict(), state)


def test_two_models_that_fit_are_refused(tmp_path):
    torch.save(under("student.", network().state_dict()) | under("teacher.", network().state_dict()), tmp_path / "a.pt")
    with pytest.raises(UserError, match=r"each of \['student.', 'teacher.'\]"):
        load_weights(network(), "network", str(tmp_path / "a.pt"))


def test_a_wrapped_model_of_another_depth_is_refused(tmp_path):
    torch.save(under("model.", build_model("resnet32", 10).state_dict()), tmp_path / "a.pt")
    with pytest.raises(UserError, match=r"unexpected \(first: layer1\.3\.conv1\.weight"):
        build_model("resnet20", 10, weights=str(tmp_path / "a.pt"))

"""`epochs=0`: evaluating and judging a model as it starts."""

import json

import pytest
import torch
from torch.nn.utils import prune

from maskconv.cli import main
from maskconv.comparison import compare
from maskconv.export.trained import load_trained
from maskconv.machine.world import World
from maskconv.models import build_model
from maskconv.training.experiment import open_session, train_arms
from tests.training.test_experiment import CPU, events, folders, weights


def test_a_trained_model_is_masked_evaluated_and_judged(learning, configure, tmp_path):
    training = configure(*learning, "mask=stock", f"output={tmp_path / 'first'}")
    (trained,) = train_arms(training)
    torch.save(start := weights(folders(training)[0]), tmp_path / "start.pth")
    arguments = [*learning, "epochs=0", f"model.weights={tmp_path / 'start.pth'}"]
    config = configure(*arguments, "mask=magnitude_90", "reference=true")
    stock, masked, reference = results = train_arms(config)
    assert (stock.top1, stock.top5, stock.epochs, stock.history) == (trained.top1, trained.top5, 0, [])

    session = open_session(config, CPU, World())
    model = build_model("resnet20", len(session.dataset.classes)).eval()
    model.load_state_dict(start)
    layers = [(layer, "weight") for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]
    prune.global_unstructured(layers, prune.L1Unstructured, amount=0.9)
    hits = torch.cat([model(images).argmax(1) == labels for images, labels in session.batches.test()])
    assert masked.top1 == reference.top1 == pytest.approx(100 * hits.double().mean().item())
    assert masked.sparsity == pytest.approx(0.9, abs=1e-5)
    assert not compare(results).ok
    assert compare(train_arms(configure(*arguments, "mask=none"))).rows[-1].verdict.outcome == "PASS"

    folder = folders(config)[1]
    images, _ = next(session.batches.test())
    torch.testing.assert_close(load_trained(folder).model(images), model(images))
    json.loads((folder / "result.json").read_text(), parse_constant=pytest.fail)
    board = events(folder)
    assert [(point.step, point.value) for point in board.Scalars("test/top1")] == [(0, pytest.approx(masked.top1))]
    assert "mask/conv1" in board.Tags()["images"]
    assert main(["compare", config.output]) == 3
    assert "0 epochs" in (tmp_path / "runs/comparison.html").read_text()

    (folder / "result.json").unlink()
    assert train_arms(config) == results

"""A clock that counts arithmetic stands in for the real one, so that no test depends on the machine."""

import copy
import json
import math
import shutil

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskconv
from maskconv.deploy import search, workshop
from maskconv.deploy.inputs import deal
from maskconv.deploy.judges import TopOne
from maskconv.deploy.outcome import Measure
from maskconv.deploy.prices import Price, layer_prices
from maskconv.deploy.release import Release


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 12, 3), nn.BatchNorm2d(12), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 6)),
    )


def generated(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(6, (count,), generator=generator)
    colours = torch.cat([torch.eye(3), -torch.eye(3)])[labels]
    return 0.5 * colours[..., None, None] + torch.randn(count, 3, 6, 6, generator=generator), labels


def counting_clock(models, input):
    def cost(model):
        graph = onnx.load(model.path).graph
        weights = sum(math.prod(tensor.dims) for tensor in graph.initializer if len(tensor.dims) == 4)
        return 1e-6 * weights / (1 + any(node.op_type == "QuantizeLinear" for node in graph.node))

    return [*map(cost, models)]


def counted_prices(path, runtime, input, layers):
    return {"0": Price(3 * 12), "3": Price(12 * 12), "8": Price()}


@pytest.fixture(scope="module", autouse=True)
def no_real_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "time_interleaved", counting_clock)
        patch.setattr(workshop, "layer_prices", counted_prices)
        yield


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(80):
        images, labels = generated(64, 100 + step)
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


BATCHES = list(zip(*(each.split(50) for each in generated(1500, 0)), strict=True))


@pytest.fixture(scope="module")
def first(model, tmp_path_factory):
    before = copy.deepcopy(model.state_dict())
    result = maskconv.optimize(model, BATCHES, tmp_path_factory.mktemp("release"), 5, progress=False)
    return result, before


@pytest.fixture
def folder(first, tmp_path):
    return shutil.copytree(first[0].path.parent, tmp_path / "release")


def top1(model, seed=1):
    images, labels = generated(4000, seed)
    with torch.no_grad():
        return 100 * float((model(images).argmax(1) == labels).float().mean())


def test_the_file_is_the_fastest_within_the_budget(model, first):
    result, before = first
    assert result.winner.cut > 0
    assert result.winner.int8
    assert result.speedup >= max(each.speedup for each in result.candidates if each.loss <= 5 and not each.confirmed)
    assert result.path.read_bytes() == result.winner.path.read_bytes()
    assert result.interval[0] <= result.loss <= min(5, result.interval[1])
    true_loss = top1(copy.deepcopy(model).eval()) - top1(maskconv.OnnxModel(result.path))
    assert result.interval[0] - 1 < true_loss < result.interval[1] + 1
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_shrunk_weights_are_those_of_the_chosen_cut(first):
    result, (images, _) = first[0], BATCHES[0]
    small = maskconv.load_shrunk(network(), torch.load(result.path.with_name("shrunk.pt"), weights_only=True)).eval()
    (in_float,) = (each for each in result.candidates if (each.cut, each.int8) == (result.winner.cut, False))
    torch.testing.assert_close(maskconv.OnnxModel(in_float.path)(images), small(images), rtol=1e-4, atol=1e-4)
    assert small[3].weight.numel() < 12 * 12 * 9


def test_the_page_and_the_table_show_every_candidate(first):
    result = first[0]
    page = result.path.with_name("report.html").read_text(encoding="utf-8")
    assert all(each.name in page and each.name in str(result) for each in result.candidates)
    assert all(text in page for text in ("<svg", "budget of 5", "dense int8", "by the labels"))
    assert "<script" not in page


def test_a_repeat_makes_and_measures_nothing(model, first, folder, monkeypatch):
    monkeypatch.setattr(workshop, "export_onnx", None)
    monkeypatch.setattr(TopOne, "measure", None)
    again = maskconv.optimize(model, BATCHES, folder, 5, progress=False)
    assert (again.winner.name, again.loss, again.interval) == (first[0].winner.name, first[0].loss, first[0].interval)


def test_a_file_that_fails_its_confirmation_is_not_taken(model, first, folder, monkeypatch):
    record = json.loads((folder / "search.json").read_bytes())
    record["losses"][f"candidates/{first[0].winner.path.name}"]["confirming"] = {"loss": 5.1, "interval": [4, 6]}
    (folder / "search.json").write_text(json.dumps(record))
    result = maskconv.optimize(model, BATCHES, folder, 5, progress=False)
    assert result.winner.name != first[0].winner.name
    assert result.loss <= 5
    assert "lost 5.10 when confirmed" in str(result)


def test_where_nothing_fits_it_gives_the_dense_file(model, folder):
    def metric(predict):
        return -1e6 * float((predict(BATCHES[0][0]) - expected).abs().max())

    expected = copy.deepcopy(model).eval()(BATCHES[0][0]).detach()
    shutil.rmtree(folder / "candidates")
    result = maskconv.optimize(model, BATCHES[:4], folder, 1, metric=metric, progress=False)
    assert (result.winner.name, result.loss, result.interval, result.speedup) == ("dense, float", 0, None, 1)
    assert "No faster file fits" in str(result)
    assert metric(maskconv.OnnxModel(result.path)) > -100
    assert not (folder / "shrunk.pt").exists()


def test_labels_in_another_order_are_left_out(model, first):
    dense, narrow = first[0].candidates[0].path, first[0].winner.path
    inputs = deal(model, [(images, (labels + 3) % 6) for images, labels in BATCHES], 5, None, None, judged=True)
    judge = TopOne(dense, "onnxruntime", inputs)
    expected = maskconv.estimate_loss(dense, narrow, inputs.choosing.batches)
    assert judge.measure(narrow, confirming=False) == Measure(expected.loss, expected.interval)
    assert "no better on them than chance" in judge.basis


def test_the_three_parts_share_no_input_and_keep_their_labels():
    numbers = torch.arange(300)
    batches = [((rows.float()[:, None], rows[:, None]), rows) for rows in numbers.split(7)]
    inputs = deal(nn.Bilinear(1, 1, 2), [((a, b.float()), rows) for (a, b), rows in batches], 3, 500, None, judged=True)
    parts = inputs.fitting, inputs.choosing, inputs.confirming
    for part in parts:
        assert all(torch.cat(column).flatten().equal(part.labels.float()) for column in zip(*part.batches, strict=True))
    assert torch.cat([part.labels for part in parts]).sort().values.equal(numbers)
    assert inputs.confirming.labels.min() < 100 < inputs.fitting.labels.max()
    assert [len(each) for each in inputs.timed] == [500, 500]


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_the_profile_is_mapped_to_the_layers(first, runtime):
    pytest.importorskip(runtime)
    for dense in first[0].candidates[:2]:
        prices = layer_prices(dense.path, runtime, torch.randn(512, 3, 6, 6), {"0", "3", "8"})
        assert {name for name, price in prices.items() if price.product} >= {"0", "3"}


@pytest.mark.parametrize(
    "name", ["model.onnx", "shrunk.pt", "report.html", "search.json", "candidates/cut-00-int8.onnx"]
)
def test_a_changed_file_is_never_replaced(model, folder, name):
    (folder / name).write_text("mine")
    with pytest.raises(FileExistsError, match="choose another folder"):
        maskconv.optimize(model, BATCHES[::-1], folder, 5, progress=False)
    assert (folder / name).read_text() == "mine"
    assert (folder / "candidates/cut-00-float.onnx").exists()


def test_another_models_release_is_refused(folder):
    with pytest.raises(FileExistsError, match="another model"):
        maskconv.optimize(network(), BATCHES, folder, 5)


def test_other_inputs_start_afresh_and_keep_the_users_files(folder):
    (folder / "candidates/notes.txt").write_text("mine")
    release = Release(folder, json.loads((folder / "search.json").read_bytes())["model"], "other inputs")
    assert [path.name for path in (folder / "candidates").iterdir()] == ["notes.txt"]
    assert release.losses == {}
    assert (folder / "model.onnx").exists()


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (BATCHES[:2], {"max_loss": 1}, "on 100 inputs. It takes at least 450"),
        (BATCHES, {"max_loss": 0}, "above 0"),
        (BATCHES, {"max_loss": math.nan}, "above 0"),
        (BATCHES, {"runtime": "tensorrt"}, "Unknown runtime"),
        (BATCHES, {"batch_size": 0}, "at least 1"),
        (BATCHES, {"confirm": len}, "beside it"),
        (BATCHES, {"exclude": "nothing"}, "nothing"),
        (BATCHES[0][0], {}, "Pass a DataLoader"),
        ([], {}, "empty"),
        ([(images, labels + 1) for images, labels in BATCHES], {}, "a label is 6"),
        ([(images, labels.float()) for images, labels in BATCHES], {}, "give a metric"),
        ([*BATCHES, BATCHES[0][0]], {}, "1550 inputs have 1500 labels"),
        ([BATCHES[0][0], torch.randn(500, 3, 8, 8)], {}, "one size"),
        ([torch.randn(500, 1, 6, 6)], {}, "fails on these batches"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(model, tmp_path, batches, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        maskconv.optimize(model, batches, tmp_path / "release", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_model_that_is_no_classifier_needs_a_metric(tmp_path):
    with pytest.raises(ValueError, match="Give a metric"):
        maskconv.optimize(nn.Conv2d(3, 3, 1), BATCHES, tmp_path)

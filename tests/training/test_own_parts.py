"""The user's own network, convolution, optimizer, schedule and loss, by name."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

import maskconv
from maskconv.cli import main
from maskconv.config.names import resolve
from maskconv.config.sources import forget_edited
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World
from maskconv.models import build_model
from maskconv.runs import identity
from maskconv.runs.checkpoints import read_checkpoint
from maskconv.training.engine import Engine
from maskconv.training.experiment import open_session, train_arms
from maskconv.training.rebuilding import rebuild_model
from maskconv.utils.errors import CheckFailed, UserError
from tests.training.test_experiment import events

pytestmark = pytest.mark.filterwarnings("error:The code of")
CPU = Hardware(torch.device("cpu"))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, tiny):
    shutil.copy(Path(__file__).with_name("own_parts.py"), tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    tiny.append("model.name=mine:Net")
    yield
    for name in ("mine", "my_score"):
        sys.modules.pop(name, None)


def runs_of(config):
    return identity.plan_runs(config, open_session(config, CPU, World()).dataset, CPU, 1)


def checkpoint(config):
    return read_checkpoint(runs_of(config)[-1].folder / "checkpoint.pt")


def losses(result):
    return [record.train_loss for record in result.history]


def assert_rebuilds(config, result):
    model, batches = rebuild_model(checkpoint(config), run_code=True), open_session(config, CPU, World()).batches
    each = [torch.nn.functional.cross_entropy(model(x), y, reduction="none") for x, y in batches.test()]
    assert torch.cat(each).mean().item() == pytest.approx(result.history[-1].test_loss, rel=1e-5)
    return model


def interrupted(config, monkeypatch):
    def train_step(engine, batch, step, original=Engine.train_step):
        if step == 5:
            raise MemoryError
        return original(engine, batch, step)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
        patch.setattr(Engine, "train_step", train_step)
        train_arms(config)


def test_an_own_network_trains_with_its_arguments_and_is_rebuilt_only_when_asked(configure):
    config = configure("model.arguments.width=6", "twin_steps=1")
    stock, masked = train_arms(config)
    assert [layer.weights for layer in stock.layers] == [6 * 3 * 9, 6 * 6 * 9]
    assert stock.macs == 162 * 6 * 6 + 324 * 4 * 4 + 6 * 10
    assert masked.macs == masked.layers[0].live * 36 + masked.layers[1].live * 16 + 60
    assert_rebuilds(config, masked)
    stored = checkpoint(config)
    del sys.modules["mine"]
    with pytest.raises(UserError, match="running mine:Net"):
        rebuild_model(stored)
    with pytest.raises(UserError, match="running mine:Net"):
        build_model(stored["network"]["model_name"], 10)
    assert "mine" not in sys.modules
    Path("mine.py").write_text(Path("mine.py").read_text().replace("nn.ReLU()", "nn.Tanh()"))
    forget_edited()
    with pytest.warns(UserWarning, match="mine:Net has changed"):
        rebuild_model(stored, run_code=True)


@pytest.mark.parametrize("mask", ["none", "channel_50"])
def test_an_own_convolution_is_audited_twinned_and_trains_as_the_stock_one(configure, capsys, mask):
    (expected,) = train_arms(configure(f"mask={mask}", "baseline=false"))
    config = configure(f"mask={mask}", "mask.conv=mine.py:Conv", "twin_steps=1", "kernel=auto")
    _, result = train_arms(config)
    shown = capsys.readouterr().out
    assert "Audit of Conv: OK" in shown
    assert "Twin check" in shown
    assert "without the dead channels" not in shown
    assert losses(result) == pytest.approx(losses(expected), rel=1e-4)
    model, before = assert_rebuilds(config, result), resolve("mine:Conv").calls
    model(torch.zeros(1, 3, 8, 8))
    assert resolve("mine:Conv").calls == before + 2


@pytest.mark.parametrize(("options", "check"), [("audit=true", "Audit"), ("audit=false", "Twin")])
def test_a_wrong_convolution_trains_nothing(configure, options, check):
    with pytest.raises(CheckFailed, match=rf"(?s){check}.*weight gradient.*Nothing was trained"):
        train_arms(configure("mask.conv=mine:WrongConv", "twin_steps=1", options))
    assert not Path("runs").exists()


@pytest.mark.parametrize("part", ["model.name=mine:Viewing", "mask.conv=mine:viewing_conv"])
def test_code_that_needs_contiguous_tensors_gets_them(configure, capsys, part):
    config = configure(part, "twin_steps=1", "epochs=1", "baseline=false")
    (result,) = train_arms(config)
    assert "contiguous ones" in capsys.readouterr().out
    assert_rebuilds(config, result)


def test_an_own_loss_gets_its_arguments(configure):
    common = ("mask=stock", "label_smoothing=0", "optimizer.weight_decay=0")
    (plain,) = train_arms(configure(*common, "optimizer.lr=0.1"))
    (own,) = train_arms(configure(*common, "optimizer.lr=0.05", "loss=mine:scaled_loss", "loss_arguments={factor:2}"))
    assert losses(own) == pytest.approx([2 * loss for loss in losses(plain)], rel=1e-5)


def test_torchs_classes_serve_as_own_parts(configure):
    (plain,) = train_arms(configure("mask=stock"))
    names = ("optimizer.name=torch.optim:SGD", "optimizer.arguments.nesterov=true", "loss=torch.nn:CrossEntropyLoss")
    (own,) = train_arms(configure("mask=stock", *names))
    assert losses(own) == pytest.approx(losses(plain), rel=1e-5)
    assert not [key for key in own.recipe if key.endswith("_source") and key != "model.name_source"]


def test_an_own_schedule_scales_each_group_of_an_own_optimizer(configure):
    config = configure("mask=stock", "optimizer.name=mine:slow_body", "optimizer.schedule=mine:linear")
    train_arms(config)
    assert [group["lr"] for group in checkpoint(config)["optimizer"]["param_groups"]] == pytest.approx(
        [1 / 800, 1 / 80]
    )


@pytest.mark.parametrize("mask", ["gradual_90", "rigl_90 mask.every=2", "feather_90"])
def test_the_whole_recipe_resumes_bit_for_bit_and_gives_the_sparse_average(configure, monkeypatch, mask):
    recipe = "name=torch.optim:RMSprop lr=0.01 schedule=one_cycle clip=1 accumulate=2 average=0.9"
    whole = configure(*f"mask={mask}".split(), "baseline=false", *(f"optimizer.{word}" for word in recipe.split()))
    parted = replace(whole, output="parted")
    interrupted(parted, monkeypatch)
    (resumed,), (result,) = train_arms(parted), train_arms(whole)
    assert losses(resumed) == losses(result)
    for key in ("model", "unaveraged"):
        torch.testing.assert_close(checkpoint(parted)[key], checkpoint(whole)[key], rtol=0, atol=0)
    average, last = checkpoint(whole)["model"], checkpoint(whole)["unaveraged"]
    assert torch.equal(average["4.mask"], last["4.mask"])
    assert not torch.equal(average["9.weight"], last["9.weight"])
    assert result.sparsity == pytest.approx(0.9, abs=0.005)
    assert_rebuilds(whole, result)


def test_an_edited_network_gets_a_new_baseline_and_a_new_comment_does_not(configure):
    source, before = Path("mine.py").read_text(), runs_of(configure())[0].folder
    Path("mine.py").write_text(f"# A remark.\n{source}")
    assert runs_of(configure())[0].folder == before
    Path("mine.py").write_text(source.replace("width=8", "width=4"))
    (result,) = train_arms(configure("mask=stock"))
    assert result.layers[0].weights == 4 * 3 * 9
    assert not before.exists()


def test_a_released_run_with_an_own_score_resumes_until_the_score_is_edited(configure, monkeypatch, capsys):
    Path("my_score.py").write_text("def score(weight):\n    return weight.abs()")
    config = configure("mask.score=my_score:score", "baseline=false")
    with monkeypatch.context() as release:  # which hashed no score, and named no overrides
        release.setattr(identity, "_CODE", ("model.name",))
        release.setattr(identity, "departures", lambda *_: {})
        interrupted(config, monkeypatch)
    (folder,) = Path("runs").iterdir()
    written, begun = (path.stat().st_mtime for path in (Path("my_score.py"), folder / "config.yaml"))
    os.utime("my_score.py", (begun + 1, begun + 1))  # an edit before the upgrade counts too
    assert runs_of(config)[0].folder.name != folder.name
    os.utime("my_score.py", (written, written))
    train_arms(config)
    assert "Resuming at step 4" in capsys.readouterr().out
    assert list(Path("runs").iterdir()) == [folder]
    assert runs_of(config)[0].folder.name == folder.name
    Path("my_score.py").write_text("def score(weight):\n    return -weight.abs()")
    assert runs_of(config)[0].folder.name != folder.name


def test_a_shrunk_model_is_a_start_also_for_other_classes(configure):
    images = torch.randn(2, 3, 8, 8)
    for classes in (7, 10):
        small = maskconv.shrink(maskconv.prune(resolve("mine:Net")(classes).eval(), 0.5, pattern="channel"), images)
        torch.save(small.state_dict(), "small.pt")
        start = build_model("mine:Net", 10, weights="small.pt", run_code=True).eval()
        assert start[0].out_channels == small[0].out_channels < 8
        torch.testing.assert_close(*(torch.nn.Sequential(*list(each)[:-1])(images) for each in (start, small)))
    torch.testing.assert_close(start(images), small(images))
    config = configure("model.weights=small.pt", "baseline=false", "twin_steps=1")
    assert assert_rebuilds(config, *train_arms(config))[0].weight.shape == small[0].weight.shape


def test_a_timm_name_gives_timms_network(configure):
    config = configure("model.name=test_resnet", "model.arguments.drop_rate=0.2", "baseline=false", "epochs=1")
    model = assert_rebuilds(config, *train_arms(config))
    assert (type(model), model.drop_rate) == (timm.models.ResNet, 0.2)
    assert type(build_model("timm/resnet18", 3)) is timm.models.ResNet


def test_validation_accuracy_is_reported(configure, capsys):
    config = configure("mask=stock", "data.validation=0.25")
    (result,) = train_arms(config)
    model, batches = assert_rebuilds(config, result), open_session(config, CPU, World()).batches
    hits = torch.cat([model(x).argmax(1) == y for x, y in batches.validation()])
    assert events(runs_of(config)[0].folder).Scalars("validation/top1")[-1].value == result.validation_top1
    assert result.validation_top1 == result.history[-1].validation_top1 == 100 * hits.sum().item() / 16
    assert f"validation top-1 {result.validation_top1:.2f}" in capsys.readouterr().out


def failure(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["train", *arguments])
    assert stop.value.code in (1, 3)
    assert not Path("runs").exists()
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.name=mine:Nett", "has no 'Nett'. It defines: Net"),
        ("model.name=yours:Net", "No module named 'yours'"),
        ("model.name=mine:F", "Name a function or a class"),
        ("model.name=mine:no_classes", "called with (num_classes=...), but takes ()"),
        ("model.arguments.depth=3", "takes (num_classes, width=8)"),
        ("model.name=resnet18 model.arguments.depth=3", "unexpected keyword argument 'depth'"),
        ("model.name=mine:not_a_module", "must return a torch.nn.Module, not int"),
        ("model.name=mine:fixed_head", "in 10 classes, not torch.float32 of shape (2, 7)"),
        ("model.name=mine:Auxiliary", "not tuple"),
        ("model.name=mine:grey", "takes images of one channel, but a run gives three"),
        ("mask.conv=mine:score", "does not take an input and a weight"),
        ("mask.conv=mine:flat_conv audit=false", "must return a 4D tensor"),
        ("mask.score=mine:linear mask.start=0.5", "mask.score=mine:linear"),
        ("optimizer.name=mine:score", "called with (parameters, lr=...), but takes (weight)"),
        ("optimizer.name=torch.optim:LBFGS", "refuses its settings"),
        ("optimizer.name=mine:Forgetful", "could not be resumed"),
        ("optimizer.arguments.betas=[0.9,0.9]", "unexpected keyword argument 'betas'"),
        ("optimizer.schedule=mine:score", "called with (step, steps)"),
        ("optimizer.schedule=torch.optim.lr_scheduler:StepLR", "Name a function of (step, steps)"),
        ("optimizer.schedule=mine:negative", "returns -1 at step 7 of 8"),
        ("optimizer.accumulate=9", "up to 8"),
        ("loss=mine:scaled_loss", "missing a required argument: 'factor'"),
        ("loss=mine:each_loss", "not shape (16,)"),
        ("loss=torch.nn:NLLLoss augment.mixup=1", "class shares, because of mixup"),
    ],
)
def test_a_wrong_part_gets_one_line_before_training(tiny, capsys, overrides, message):
    (line,) = failure([*tiny, *overrides.split()], capsys).splitlines()
    assert message in line


@pytest.mark.parametrize(
    "overrides",
    [
        *("model.name=mine:Broken", "model.name=mine:missing_file", "optimizer.name=mine:broken", "loss=mine:broken"),
        *("mask.score=mine:broken_score mask.start=0.5", "mask.conv=mine:broken", "model.name=bad:Net"),
    ],
)
def test_an_error_in_their_code_shows_their_traceback(tiny, capsys, overrides):
    Path("bad.py").write_text('raise ValueError("my own mistake")')
    shown = failure([*tiny, *overrides.split()], capsys)
    assert shown.startswith(f'Traceback (most recent call last):\n  File "{Path.cwd()}')
    assert 'Error("my own mistake")' in shown

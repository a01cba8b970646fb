"""The loss, and where the teacher comes from."""

import copy
import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import maskconv
from maskconv.machine.world import World
from maskconv.models import build_model
from maskconv.runs.identity import plan_runs
from maskconv.training.arms import Learner
from maskconv.training.distillation import Teacher
from maskconv.training.engine import Engine
from maskconv.training.experiment import open_session, train_arms
from maskconv.training.loop import Training
from maskconv.training.reporting.monitor import Outlook
from maskconv.utils.errors import UserError
from tests.training.test_experiment import CPU, after_step, crash, folders, weights


def test_a_step_descends_hintons_loss(configure):
    """His equation 2: a soft target's gradient is (q - p) / T, and he weights it by T²."""
    student, teacher = nn.Linear(6, 5), nn.Linear(6, 5)
    inputs, labels = torch.randn(8, 6), torch.randint(5, (8,))
    with torch.no_grad():
        logits = student(inputs)
        hard = logits.softmax(1) - torch.eye(5)[labels]
        soft = ((logits / 3).softmax(1) - (teacher(inputs) / 3).softmax(1)) / 3
    learner = Learner(student, torch.optim.SGD(student.parameters()))
    engine = Engine(learner, configure("label_smoothing=0"), 1, CPU, World(), Teacher(teacher, 0.7, 3.0))
    reported, _ = engine.train_step((inputs, labels), 0)
    torch.testing.assert_close(student.weight.grad, (0.3 * hard + 0.7 * 9 * soft).T @ inputs / 8)
    torch.testing.assert_close(reported, -logits.log_softmax(1)[range(8), labels].mean())
    assert teacher.weight.grad is None


def train_and_see_teachers(config):
    seen, blend = [], Teacher.blend

    def watched(teacher, *arguments):
        loss = blend(teacher, *arguments)
        seen.append(copy.deepcopy(teacher.model.state_dict()))
        return loss

    with mock.patch.object(Teacher, "blend", watched):
        train_arms(config)
    return seen


def test_the_shared_baseline_teaches_a_narrow_run_which_resumes_exactly(configure, tmp_path):
    plain = configure("mask=channel_50", "kernel=auto", "optimizer.lr=0.01", "data.train_limit=32")
    config = replace(plain, mask=replace(plain.mask, teacher="baseline"))
    stock, taught = folders(config)
    assert stock == folders(plain)[0]
    assert taught != folders(plain)[1]
    with mock.patch.object(logging.getLogger("maskconv.training.narrow"), "info") as said:
        seen = train_and_see_teachers(config)
    assert "without the dead channels" in said.call_args.args[0]
    torch.testing.assert_close(seen, [weights(stock)] * 4, rtol=0, atol=0)

    whole = weights(taught)
    taught.rename(tmp_path / "whole")
    with after_step(3, crash), pytest.raises(MemoryError):
        train_arms(config)
    assert len(train_and_see_teachers(replace(config, baseline=False))) == 2
    torch.testing.assert_close(weights(taught), whole, rtol=0, atol=0)

    (stock / "checkpoint.pt").unlink()
    train_arms(config)  # a finished run needs no teacher
    with pytest.raises(UserError, match=r"checkpoint\.pt, which is gone"):
        train_arms(replace(config, mask=replace(config.mask, temperature=2.0)))


def test_the_starting_weights_teach_unless_their_head_is_new(configure, tmp_path):
    arguments = "mask.teacher=start", "baseline=false", "epochs=1", f"model.weights={tmp_path / 'start.pth'}"
    torch.save(build_model("resnet20", 7).state_dict(), tmp_path / "start.pth")
    with pytest.raises(UserError, match=r"fc\.weight starts afresh"):
        train_arms(configure(*arguments))
    assert not (tmp_path / "runs").exists()
    classes = len(open_session(configure(), CPU, World()).dataset.classes)
    torch.save(start := build_model("resnet20", classes).state_dict(), tmp_path / "start.pth")
    torch.testing.assert_close(train_and_see_teachers(configure(*arguments)), [start] * 4, rtol=0, atol=0)


def test_a_student_waits_for_the_launch_that_trains_its_teacher(configure):
    config = configure("mask.teacher=baseline", "epochs=1", "data.train_limit=16")
    session = open_session(config, CPU, World())
    stock, taught = plan_runs(config, session.dataset, CPU, 1)

    def finish_elsewhere(seconds):
        assert not taught.folder.exists()
        Training(stock, session, Outlook()).train()

    with stock.claim(), mock.patch("maskconv.training.experiment.time", sleep=mock.Mock(side_effect=finish_elsewhere)):
        assert [result.arm for result in train_arms(config)] == ["stock", "masked"]


def test_the_features_error_is_added_as_a_share_of_the_teachers_square(configure):
    student, teacher = (nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 5)) for _ in range(2))
    inputs, labels = torch.randn(8, 6), torch.randint(5, (8,))

    def gradients(feature_weight):
        ours = copy.deepcopy(student)
        learner, taught = Learner(ours, torch.optim.SGD(ours.parameters())), copy.deepcopy(teacher)
        engine = Engine(learner, configure(), 1, CPU, World(), Teacher(taught, 0.7, 3.0, feature_weight))
        engine.train_step((inputs, labels), 0)
        return [parameter.grad for parameter in ours.parameters()]

    wanted = teacher[:2](inputs).detach()
    error = (student[:2](inputs) - wanted).square().sum() / wanted.square().sum()
    expected = torch.autograd.grad(4 * error, list(student.parameters()), materialize_grads=True)
    added = tuple(after - before for after, before in zip(gradients(4.0), gradients(0.0), strict=True))
    torch.testing.assert_close(added, expected)


class ByKeyword(nn.Sequential):
    def forward(self, x):
        return self[2](input=self[1](self[0](x)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_features_of_the_teachers_copy_have_no_error_in_spite_of_dropout(inplace, compiled):
    student, inputs = ByKeyword(nn.Linear(6, 7), nn.Dropout(0.5, inplace), nn.Linear(7, 5)), torch.randn(8, 6)
    teacher = Teacher(copy.deepcopy(student).eval(), weight=0.0, temperature=1.0, feature_weight=1.0)
    teacher.watch(student)
    forward = torch.compile(student, backend="aot_eager", fullgraph=True) if compiled else student
    for _ in range(2):
        assert teacher.blend(torch.zeros(()), forward(inputs), inputs) == 0
    student[0].bias.detach().add_(1)
    assert teacher.blend(torch.zeros(()), forward(inputs), inputs) > 0


def test_a_student_with_fewer_features_than_its_teacher_is_refused_before_training(configure, tmp_path):
    dense, images = build_model("resnet20", 10), torch.randn(1, 3, 8, 8)
    torch.save(dense.state_dict(), tmp_path / "dense.pth")
    small = maskconv.shrink(maskconv.prune(dense, 0.5, pattern="channel", example_input=images), images)
    torch.save(small.state_dict(), tmp_path / "small.pth")
    files = f"model.weights={tmp_path / 'small.pth'}", f"mask.teacher={tmp_path / 'dense.pth'}"
    with pytest.raises(UserError, match="the model has 32 and its teacher 64"):
        train_arms(configure("mask=none", *files, "mask.feature_weight=4"))
    assert not (tmp_path / "runs").exists()


def test_a_file_teaches_and_its_contents_identify_the_run(configure, tmp_path):
    path, classes = tmp_path / "dense.pth", len(open_session(configure(), CPU, World()).dataset.classes)
    torch.save(build_model("resnet20", 7).state_dict(), path)
    config = configure(f"mask.teacher={path}", "mask.feature_weight=4", "baseline=false", "epochs=1")
    with pytest.raises(UserError, match=r"fc\.weight starts afresh: .*dense\.pth"):
        train_arms(config)
    before = folders(config)
    torch.save(dense := build_model("resnet20", classes).state_dict(), path)
    assert folders(config) != before
    torch.testing.assert_close(train_and_see_teachers(config), [dense] * 4, rtol=0, atol=0)


def test_a_damaged_teacher_is_named(configure, tmp_path):
    (tmp_path / "dense.pth").write_text("no weights")
    with pytest.raises(UserError, match=r"mask\.teacher=.*dense\.pth is read as model\.weights is"):
        train_arms(configure(f"mask.teacher={tmp_path / 'dense.pth'}"))


def test_features_need_a_linear_layer(configure, tmp_path):
    config = configure("model.name=squeezenet1_1", "model.stem=imagenet", "data.resize=32", "mask.teacher=baseline")
    with pytest.raises(UserError, match="squeezenet1_1 calls none"):
        train_arms(replace(config, mask=replace(config.mask, feature_weight=4.0)))
    assert not (tmp_path / "runs").exists()


def test_features_behind_a_functional_dropout_are_refused(configure):
    model = "model.name=test_resnet", "model.stem=imagenet", "data.resize=32", "+model.arguments.drop_rate=0.2"
    with pytest.raises(UserError, match=r"F\.dropout"):
        train_arms(configure(*model, "mask.teacher=baseline", "mask.feature_weight=4"))


def test_a_fused_run_with_features_and_relative_rates_resumes_exactly(configure, tmp_path):
    teacher = "mask.teacher=baseline", "mask.feature_weight=4"
    config = configure("optimizer=adamw", "optimizer.relative=true", *teacher, "kernel=auto", "data.train_limit=32")
    train_arms(config)
    whole = weights(taught := folders(config)[1])
    taught.rename(tmp_path / "whole")
    with after_step(3, crash), pytest.raises(MemoryError):
        train_arms(config)
    train_arms(config)
    torch.testing.assert_close(weights(taught), whole, rtol=0, atol=0)


def test_features_reach_the_loss_from_one_compiled_graph(configure, monkeypatch):
    compile, gradients = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda model, mode: compile(model, backend="aot_eager", fullgraph=True))
    models = [nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 5)) for _ in range(2)]
    batch = torch.randn(8, 6), torch.randint(5, (8,))
    for compiled in (False, True):
        student, teacher = copy.deepcopy(models)
        learner = Learner(student, torch.optim.SGD(student.parameters()))
        engine = Engine(learner, configure(f"compile={compiled}"), 3, CPU, World(), Teacher(teacher, 0.7, 3.0, 4.0))
        for step in range(3):
            engine.train_step(batch, step)
            engine.evaluate([(batch[0][:2], batch[1][:2])])
        gradients.append(student[0].weight.grad)
    torch.testing.assert_close(*gradients)

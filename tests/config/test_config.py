import pytest
import torch

from maskconv.config.compose import compose, expand_sweep
from maskconv.config.files import CONF_DIR
from maskconv.models import check_model
from maskconv.training.arms import check_mask
from maskconv.training.experiment import train_arms
from maskconv.utils.errors import UserError

CHOICES = sorted(f"{path.parent.name}={path.stem}" for path in CONF_DIR.glob("*/*.yaml"))


@pytest.mark.parametrize("choice", CHOICES)
def test_every_preset_composes_under_its_own_name(choice):
    group, name = choice.split("=")
    needs = {"file": ["mask.path=masks.pt"], "compress": ["model.weights=dense.pth"]}
    config = compose([choice, *needs.get(name.partition("_")[0], [])])
    check_mask(config.mask)
    check_model(config.model.name, config.model.stem)
    if group != "experiment":
        assert getattr(config, group).name == name


def test_the_default_is_resnet50_with_the_cifar_stem_beside_its_baseline():
    config = compose([])
    assert (config.model.name, config.model.stem, config.data.name) == ("resnet50", "cifar", "cifar100")
    assert config.baseline
    assert config.mask.sparsity == 0.5


def test_recover_is_finetune_with_a_relative_rate():
    relative = "optimizer.relative=true", "optimizer.lr=7e-3"
    assert compose(["experiment=recover"]) == compose(["experiment=finetune", *relative])


def test_finetune_is_the_cpu_recipe_with_larger_images_and_a_lower_rate():
    assert compose(["experiment=finetune"]) == compose(["experiment=cpu", "data.resize=64", "optimizer.lr=1e-3"])


def test_one_value_stands_for_a_list_of_one():
    config = compose(["seeds=3", "mask.exclude=conv1"])
    assert (config.seeds, config.mask.exclude) == ([3], ["conv1"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epoch=3", "Did you mean 'epochs'"),
        ("mask.sparsty=0.5", "Did you mean 'mask.sparsity'"),
        ("+colour=red", "no key 'colour'"),
        ("mask=magnitude50", "Choose from .*magnitude_50"),
        ("mask.sparsity=50", r"for 50%, write 0\.5"),
        ("mask.sparsity=nan", "mask.sparsity=nan"),
        ("mask.score=size", "size.*magnitude"),
        ("mask.score=nowhere:score", "mask.score=nowhere:score.*No module named 'nowhere'"),
        ("mask.exclude=[stem]", "matches no module"),
        ("mask.exclude=[*]", "leaves no layer"),
        ("mask.drop=0.2", "fixed schedule takes no mask.drop"),
        ("mask.schedule=rigl mask.drop=0.2 mask.rounds=2", "rigl schedule takes no mask.rounds"),
        ("mask.tolerance=101", "from 0 to 100"),
        ("mask=0.5", "no mask=0.5. Choose from .*magnitude_50"),
        ("mask=[none,random_50]", "-m mask=none,random_50"),
        ("experiment=null", "leave it out"),
        ("mask.layers={conv1:0}", "need a plus"),
        ("model=vgg11", r"model\.name="),
        ("model.name=squeezenet1_1 model.stem=imagenet", "cannot take images of data.resize=8"),
        ("seeds=0,1", r"-m.*seeds=\[0,1\]"),
        ("data.root=/données", "two pairs of quotes"),
        ("data.root=~/x", "such as ~ need two pairs of quotes"),
        ("mask=file", "mask.path"),
        ("mask=file mask.path=absent.pt", "not a file"),
        ("mask=compress_80", "trained model. Give model.weights"),
        ("mask=compress_80 mask.schedule=gradual", "would ignore mask.schedule=gradual"),
        ("mask=compress_80 mask.score=snip", "would ignore mask.score=snip"),
        ("mask=compress_80 mask.budget=erk", "would ignore mask.budget=erk"),
        ("mask=compress_80 +mask.layers={conv1:0}", "would ignore mask.layers"),
        ("mask=compress_80 mask.path=masks.pt", "would ignore mask.path"),
        ("mask=compress_80 mask.transform=int8", "would ignore mask.transform"),
        ("mask=compress_80 mask.start=0.5", "would ignore mask.start"),
        ("mask=none mask.compress=true", "sparsity above 0"),
        ("mask=stock mask.sparsity=0.5", "untouched baseline"),
        ("mask=gradual_90 reference=true", "fixed from the first step"),
        ("augment.mixup=-1", "augment.mixup=-1.0 .* at least 0"),
        ("epochs=many", "epochs is not valid"),
        ("epochs=-1", "at least 0"),
        ("epochs=0 mask=gradual_90", "mask.schedule=gradual needs some"),
        ("epochs=0 mask.start=0.5", "mask.start=0.5 needs some"),
        ("epochs=0 mask.teacher=baseline", "mask.teacher=baseline needs some"),
        ("mask.teacher=dense", "one of baseline, start"),
        ("mask.teacher=start", "Give model.weights"),
        ("mask.teacher=baseline baseline=false", "Drop baseline=false"),
        ("mask.teacher=baseline mask=stock", "untouched baseline"),
        ("mask.teacher=baseline mask.temperature=0", "above 0"),
        ("mask.temperature=2", "no effect without a teacher"),
        ("mask.feature_weight=4", "no effect without a teacher"),
        ("mask.teacher=baseline mask.feature_weight=-1", "0 or more"),
        ("optimizer.relative=true", "needs optimizer=adamw"),
        ("mask.score_batches=1000000000", "at most 10,000"),
        ("twin_steps=1000000000", "at most 10,000"),
        ("mask.iterations=1000000000", "at most 10,000"),
        ("mask=lottery_90 mask.rounds=1000000000", "at most 10,000"),
        ("epochs=1000000000", "at most 1,000,000"),
        ("optimizer.schedule=poly", "one_cycle, or your own"),
        ("optimizer.milestones=[0.3]", "Add optimizer.schedule=step"),
        ("optimizer.schedule=step optimizer.milestones=[30,60]", "shares of the training"),
        ("optimizer.average=1", "below 1"),
        ("loss_arguments.gamma=2", "without a loss"),
        ("seeds=[1,1]", "different numbers"),
        ("seeds=[0", "key=value"),
        ("device=gpu", "auto, cpu, mps, cuda"),
        ("cuda_graphs=true", "needs a GPU"),
        ("model.stem=small", "cifar"),
    ],
)
def test_a_mistake_gets_a_line_or_two_before_any_training(configure, tmp_path, override, message):
    with pytest.raises(UserError, match=message) as caught:
        train_arms(configure(*override.split()))
    assert len(str(caught.value).splitlines()) <= 2
    assert not (tmp_path / "runs").exists()


def test_a_sweep_has_a_job_for_each_combination():
    jobs = expand_sweep(["epochs=5", "mask=none,stock", "seeds=[0,1]", "epochs=range(1,3)", "data.root='a,b'"])
    assert jobs == [
        [f"epochs={epochs}", f"mask={mask}", "seeds=[0,1]", "data.root='a,b'"]
        for epochs in (1, 2)
        for mask in ("none", "stock")
    ]


def test_an_endless_sweep_is_refused_at_once():
    with pytest.raises(UserError, match="more than 10,000 jobs"):
        expand_sweep(["seeds=range(0,1000000000)"])


def test_the_quoting_that_the_message_asks_for_works():
    assert compose(['data.root="/données (1)"']).data.root == "/données (1)"
    assert compose(['data.root="~/données (1)"']).data.root == "~/données (1)"


def test_cuda_without_a_gpu_is_refused(configure, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"no CUDA device.*device=cpu"):
        train_arms(configure("device=cuda"))

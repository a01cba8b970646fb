"""The user's own YAML files."""

import pytest
import yaml

from maskconv.config.compose import compose
from maskconv.config.files import CONF_DIR
from maskconv.runs.identity import Run
from maskconv.utils.errors import UserError

HEADER, EPOCHS = b"# @package _global_\n", b"epochs: 7\n"


@pytest.fixture
def with_file(tmp_path):
    def load(name, contents, *arguments):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(contents)
        return compose(["--config-dir", str(tmp_path), *arguments])

    return load


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("cpu.yaml", HEADER + EPOCHS),
        ("mine.yaml", b"\xef\xbb\xbf" + HEADER + EPOCHS),
        ("mine.yaml", (b"---\n" + HEADER + EPOCHS).replace(b"\n", b"\r\n")),
        ("mine.yml", EPOCHS),
    ],
)
def test_an_own_experiment_is_used_however_it_is_saved(with_file, name, contents):
    assert with_file(f"experiment/{name}", contents, f"experiment={name.partition('.')[0]}") == compose(["epochs=7"])


@pytest.mark.parametrize(
    ("contents", "arguments", "same"),
    [
        ((CONF_DIR / "config.yaml").read_bytes().replace(b"epochs: 200", EPOCHS), "mask=none", "epochs=7 mask=none"),
        (b"defaults: [config, _self_]\n" + EPOCHS, "mask=none", "epochs=7 mask=none"),
        (b"optimizer: {lr: 0.3}", "epochs=7", "optimizer.lr=0.3 epochs=7"),
        (b"optimizer: {name: adamw}\nmask: rigl_90", "", "optimizer=adamw mask=rigl_90"),
        (b"mask: {name: rigl_90, every: 5}", "mask=snip_90 model=resnet20", "mask=snip_90 model=resnet20"),
        (b"batch_size: 8", "experiment=cpu", "experiment=cpu batch_size=8"),
    ],
)
def test_an_own_config_goes_over_ours_and_under_the_command_line(with_file, contents, arguments, same):
    assert with_file("mine.yaml", contents, "-cn", "mine", *arguments.split()) == compose(same.split())


@pytest.mark.parametrize(
    "command",
    [
        "experiment=cpu mask=gradual_90 mask.sparsity=0.7 optimizer.lr=1e-5 model.arguments.groups=1",
        "mask.name=mine +mask.layers={layer4.*:0.9,conv1:0} reference=true optimizer.name=torch.optim:Adam",
    ],
)
def test_a_runs_saved_config_repeats_it(tmp_path, command):
    overrides = [*command.split(), f"output={tmp_path}"]
    for arm, changes in (("masked", []), ("stock", ["mask=stock", "reference=false"])):
        run = Run(compose([*overrides, "seeds=[3,4]"]), arm, 4, {}, {})
        run.save_config()
        kept = [word for word in overrides if arm == "masked" or "mask" not in word.partition("=")[0]]
        expected = compose([*kept, *changes, "seeds=[4]"])
        for flags in ([f"--config-dir={run.folder}"], ["--config-path", str(run.folder), "--config-name", "config"]):
            assert compose(flags) == expected
            assert list(compose(flags).mask.layers) == list(expected.mask.layers)
        assert yaml.safe_load((run.folder / "config.yaml").read_text())["seeds"] == [4]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (HEADER + b"data:\n\troot: x\n", r"config\.yaml, line 3, is not valid YAML"),
        (EPOCHS + EPOCHS, r"config\.yaml, line 2, .*duplicate key epochs"),
        (EPOCHS + b"# donn\xe9es\n", r"config\.yaml, line 2, is not UTF-8"),
        (EPOCHS.decode().encode("utf-16"), r"config\.yaml, line 1, is not UTF-8"),
        (b"epochs=7", r"config\.yaml must hold lines of `key: value`"),
        (b"epoch: 7", "Did you mean 'epochs'"),
        (b"", "sets no key"),
        (b"mask: {name: RigL_90}", "no such preset"),
        (b"mask: rigl90", "no such preset"),
        (b"mask: [1]", "takes a preset's name"),
        (b"experiment: cpu", "Add experiment=cpu"),
    ],
)
def test_a_broken_file_is_named(with_file, contents, message):
    with pytest.raises(UserError, match=message):
        with_file("config.yaml", contents)


def test_own_presets_are_among_the_choices(with_file):
    with pytest.raises(UserError, match="finetune, mine, quick"):
        with_file("experiment/mine.yml", EPOCHS, "experiment=min")


def test_a_config_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(UserError, match="no such YAML file"):
        compose([f"--config-dir={tmp_path}", "--config-name=mine"])
    with pytest.raises(UserError, match="no folder"):
        compose([f"--config-dir={tmp_path / 'absent'}"])

"""The runs here are made up: only the judging is under test."""

import csv
import io
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

import maskconv
from maskconv.cli import main
from maskconv.comparison import compare, find_results, save_result
from maskconv.comparison.charts import draw_charts
from maskconv.comparison.page import as_html
from maskconv.comparison.records import as_csv
from maskconv.comparison.text import as_latex, as_markdown
from maskconv.runs.checkpoints import save_checkpoint
from maskconv.runs.results import EpochRecord, LayerRecord, RunResult
from maskconv.utils.errors import UserError

RECIPE = {
    "model.name": "resnet50",
    "model.stem": "cifar",
    "data.fingerprint": "abc",
    "augment.crop": 4,
    "augment.flip": True,
    "augment.cutout": 8,
    "optimizer.lr": 0.1,
    "optimizer.schedule": "cosine",
}


def runs(mask, accuracies, *, arm=None, sparsity=0.5, recipe=(), kernel="auto", **fields):
    arm = arm or ("stock" if mask == "stock" else "masked")
    sparsity = 0.0 if arm == "stock" else sparsity
    treatment = {} if arm == "stock" else {"mask.sparsity": sparsity} | ({"kernel": kernel} if arm == "masked" else {})
    made = []
    for seed, top1 in enumerate(accuracies):
        history = [EpochRecord(n, 4 - top1 * n / 100, 33.0 * n, 2.0, min(30.0 * n, top1), 90.0, 5.0) for n in (1, 2, 3)]
        layers = [LayerRecord(name, 100, round(100 * (1 - sparsity))) for name in ("conv1", "layer1.0.conv1")]
        result = RunResult(mask, seed, "cifar100", top1, 94.0, sparsity, 200, 1000.0, "cpu", arm=arm, seconds=600.0)
        known = {"recipe": RECIPE | dict(recipe), "treatment": treatment, "history": history, "layers": layers}
        made.append(replace(result, **known | fields))
    return made


def words(comparison):
    return " ".join(str(comparison).split())


STOCK = runs("stock", [78.0, 78.4, 77.9])
GOOD = runs("good", [77.9, 78.2, 77.9])
BAD = runs("bad", [73.0, 73.2, 73.1], sparsity=0.9)
UNSURE = runs("unsure", [77.8, 76.6, 77.3])


def test_the_table_and_the_verdicts():
    comparison = compare([*BAD, *UNSURE, *GOOD, *STOCK])
    assert [(row.label, row.status) for row in comparison.rows] == [
        ("stock", None),
        ("good", "passed"),
        ("unsure", "inconclusive"),
        ("bad", "failed"),
    ]
    assert not comparison.ok
    assert "bad 3 73.10 ± 0.10 94.00 ± 0.00 -5.00 90.0% 10.0 min REGRESSION" in words(comparison)
    assert "add reference=true" in words(comparison)
    assert "from epoch 3 on" in words(comparison)
    assert "Recipe problem" not in words(comparison)


def test_pairs_by_seed_in_any_order():
    comparison = compare([*reversed(GOOD), *STOCK[1:]])
    assert comparison.rows[1].difference == pytest.approx(-0.1)
    assert "want of a baseline: seed 0" in words(comparison)


def test_strict_and_tolerance():
    assert compare(STOCK + UNSURE).ok
    assert not compare(STOCK + UNSURE, strict=True).ok
    assert compare(STOCK + BAD, tolerance=6, strict=True).ok
    assert compare(STOCK + [replace(run, tolerance=6) for run in BAD], strict=True).ok
    with pytest.raises(UserError, match="zero or more"):
        compare(STOCK, tolerance=float("nan"))


@pytest.mark.parametrize(("accuracies", "ok"), [([77.0], True), ([76.5], True), ([75.7], False), ([38.0, 50.0], False)])
def test_few_seeds_fail_when_each_is_behind(accuracies, ok):
    comparison = compare(STOCK + runs("mask", accuracies))
    assert comparison.rows[1].verdict.outcome == "INCONCLUSIVE"
    assert comparison.ok is ok
    assert ("fails all the same" in words(comparison)) is not ok


@pytest.mark.parametrize(
    ("answers", "outcome"), [("1" * 130 + "0" * 70, "REGRESSION"), ("0" * 70 + "1" * 130, "INCONCLUSIVE")]
)
def test_arms_are_compared_image_by_image(answers, outcome):
    recipe = {"data.test_images": 200}
    stock = runs("stock", [75.0], recipe=recipe, correct="1" * 150 + "0" * 50)
    (masked,) = runs("mask", [65.0], recipe=recipe, correct=answers)
    assert compare([*stock, masked]).rows[1].verdict.outcome == outcome
    assert compare([*stock, replace(masked, correct=None)]).ok  # by the counts, ten points of 200 images may be luck


def test_one_seed_that_repeats_the_baseline_passes():
    assert compare([STOCK[0], *runs("none", [78.0], sparsity=0.0)], strict=True).ok
    assert not compare([STOCK[0], *runs("none", [78.0], history=[])], strict=True).ok


def test_says_when_the_tolerance_reaches_down_to_chance():
    assert "a mask at chance could pass" in words(compare(runs("stock", [5.0]) + runs("mask", [5.0]), tolerance=4))
    assert "at chance" not in words(compare(STOCK + GOOD))


@pytest.mark.parametrize(
    ("dataset", "recipe", "guessed", "learnt"),
    [
        ("folder", {"data.chance": 80.0, "data.test_images": 1000}, 82.5, 84.0),
        # The first release stored neither figure.
        ("cifar100", {}, 1.9, 2.1),
        ("cifar100", {"data.test_limit": 100}, 4.0, 5.0),
        ("cifar10", {"data.test_limit": 10**6}, 10.9, 11.1),
        ("synthetic", {}, 13.0, 14.0),
        ("synthetic", {"data.test_limit": 5000}, 10.9, 11.5),
        ("folder", {}, 1.0, 2.0),
        ("folder", {"data.test_limit": 50}, 0.0, 2.0),
        ("folder", {"data.test_limit": 2**62}, 1.0, 2.0),
    ],
)
def test_a_baseline_at_chance_fails_whatever_the_tolerance(dataset, recipe, guessed, learnt):
    for top1, ok in ((guessed, False), (learnt, True)):
        arms = (runs(mask, [top1] * 2, dataset=dataset, recipe=recipe) for mask in ("stock", "mask"))
        comparison = compare([run for arm in arms for run in arm], tolerance=50)
        assert comparison.ok is ok
        assert ("PASS" in words(comparison)) is ok
        assert ("learnt nothing" in words(comparison)) is not ok


def test_a_new_run_pairs_with_a_released_baseline_and_tells_its_chance():
    known = {"data.chance": 50.0, "data.test_images": 100}
    baseline = runs("stock", [55.0], dataset="folder")
    assert "do not say what guessing scores" in words(compare(baseline + runs("old", [55.0], dataset="folder")))
    assert compare(baseline + runs("new", [55.0], dataset="folder", recipe=known)).rows[1].verdict.baseline_at_chance


def test_either_arm_alone():
    assert compare(STOCK, strict=True).ok
    comparison = compare(BAD)
    assert comparison.ok
    assert "there is no baseline" in words(comparison)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"recipe": {"optimizer.lr": 0.5}}, "optimizer.lr is 0.5 here and 0.1 there"),
        ({"recipe": {"data.fingerprint": "xyz"}}, "data.fingerprint is xyz here and abc there"),
        ({"recipe": {"augment.mixup": 1.0}}, "augment.mixup is 1.0 here and 0.0 there"),
        ({"dataset": "cifar10"}, "dataset is cifar10 here and cifar100 there"),
        ({"epochs": 3}, "epochs is 3 here and 200 there"),
    ],
)
def test_refuses_to_pair_other_recipes(change, named):
    comparison = compare(STOCK + runs("other", [70, 70, 70], **change))
    assert comparison.rows[1].verdict is None
    assert named in words(comparison)


def test_each_recipe_and_treatment_stands_apart():
    fast = {"optimizer.lr": 0.5}
    others = runs("stock", [74, 74, 74], recipe=fast) + runs("good", [74, 74, 74], recipe=fast)
    comparison = compare(STOCK + GOOD + runs("good", [78, 78.4, 78], kernel="sparse") + others, strict=True)
    assert comparison.ok
    assert [study.title.split(", ")[-1] for study in comparison.studies] == ["optimizer.lr=0.1", "optimizer.lr=0.5"]
    assert [row.label for row in comparison.rows[1:3]] == ["good, kernel=auto", "good, kernel=sparse"]


def test_a_copy_counts_once_and_a_rival_is_refused():
    assert compare(STOCK + GOOD + GOOD).rows[1].verdict.seeds == 3
    with pytest.raises(UserError, match="two runs of 'good' with seed 0"):
        compare(STOCK + GOOD + runs("good", [50]))


@pytest.mark.parametrize(
    ("third_arm", "cost", "fault"),
    [([73.1, 73.0, 73.2], True, False), ([77.9, 78.3, 77.9], False, True), ([75.5, 75.8, 75.6], True, True)],
)
def test_the_third_arm_tells_cost_from_fault(third_arm, cost, fault):
    text = words(compare(STOCK + BAD + runs("bad", third_arm, arm="reference", sparsity=0.9)))
    assert ("Cost of the mask" in text) is cost
    assert ("Fault of the implementation" in text) is fault


def test_a_fault_fails_without_a_baseline():
    assert not compare(BAD + runs("bad", [78, 78.1, 78], arm="reference", sparsity=0.9)).ok


def test_names_an_emptied_layer():
    emptied = runs("mask", [1, 1, 1], layers=[LayerRecord("layer4.0.conv2", 9, 0)])
    assert "empties 1 layer, first layer4.0.conv2" in words(compare(STOCK + emptied))


def test_a_poor_baseline_is_a_recipe_problem():
    poor = {"model.stem": "imagenet", "optimizer.schedule": "constant"}
    poor |= {"augment.crop": 0, "augment.flip": False, "augment.cutout": 0}
    comparison = compare(runs("stock", [38.0], recipe=poor))
    assert comparison.ok
    for sign in (
        "77.39%",
        "ImageNet stem on 32-pixel",
        "No augmentation",
        "No learning-rate schedule",
        "train/test gap",
    ):
        assert sign in words(comparison)
    assert compare(runs("stock", [70.0], history=[])).studies[0].recipe_signs[0].startswith("The config shows no")
    assert compare(runs("stock", [38.0], dataset="folder")).studies[0].recipe_problem is None


def save(folder, results):
    for index, result in enumerate(results):
        result.save(folder / f"run{index}")
    return str(folder)


def test_the_command_writes_every_report(tmp_path, capsys):
    folder = save(tmp_path, STOCK + GOOD + BAD + UNSURE)
    (tmp_path / "notes.txt").write_text("stray")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "pending").mkdir()
    for name in ("config.yaml", ".lock"):
        (tmp_path / "pending" / name).touch()
    (figures := tmp_path / "comparison-figures").mkdir()
    for name in ("recipe2-top1.pdf", "recipe1-mine.svg"):
        (figures / name).touch()
    assert main(["compare", folder]) == 3
    printed = capsys.readouterr()
    assert "REGRESSION" in printed.out
    assert "pending has not finished" in printed.err

    record = json.loads((tmp_path / "comparison.json").read_text())
    assert (record["format_version"], record["ok"]) == (1, False)
    outcomes = [row["verdict"] and row["verdict"]["outcome"] for row in record["studies"][0]["rows"]]
    assert outcomes == [None, "PASS", "INCONCLUSIVE", "REGRESSION"]
    suites = ElementTree.parse(tmp_path / "comparison.xml").getroot()
    assert [suites.get(name) for name in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert suites.find(".//failure/..").get("name") == "bad"
    assert "| bad | 3 | 73.10 ± 0.10 |" in (tmp_path / "comparison.md").read_text(encoding="utf-8")
    page = (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert page.count("<svg") == 4
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert (
        r"bad & 3 & 73.10 $\pm$ 0.10 & 94.00 $\pm$ 0.00 & $-$5.00 & 90.0\% \\"
        in (tmp_path / "comparison.tex").read_text()
    )
    assert len((tmp_path / "comparison.csv").read_text().splitlines()) == 5
    names = [
        f"recipe1-{name}.{kind}" for name in ("top1", "train_loss", "sparsity", "density") for kind in ("pdf", "png")
    ]
    assert {path.name for path in figures.iterdir()} == {*names, "recipe1-mine.svg"}
    assert (figures / "recipe1-sparsity.pdf").read_bytes().startswith(b"%PDF")
    with Image.open(figures / "recipe1-sparsity.png") as image:
        assert (np.asarray(image.convert("RGB")) == (0, 0x72, 0xB2)).all(-1).any()


def test_names_stay_text(tmp_path, capsys):
    name = "<script>alert(1)</script>|*$\\frac$\x1b[2J\n"
    hostile = runs(name, [70], layers=[LayerRecord(name[:8] + "$\\frac$日", 9, 3)], recipe={name: name})
    folder = save(tmp_path, runs("stock", [78], recipe={name: name}) + hostile)
    assert main(["compare", folder]) == 3
    assert "\x1b" not in capsys.readouterr().out
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "comparison.html").read_text(encoding="utf-8"))
    assert "svg" in tags
    assert "script" not in tags
    assert "<script>$\\frac$日" in texts  # the layer, which only the chart names
    assert ElementTree.parse(tmp_path / "comparison.xml").find(".//testcase").get("name").startswith("<script>")
    assert r"| \<script\>alert(1)\</script\>\|\*" in (tmp_path / "comparison.md").read_text(encoding="utf-8")


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("maskconv.comparison.figures.draw_charts", lambda rows: [])


@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize(
    ("results", "options", "status"),
    [
        (STOCK + GOOD, ["--strict"], 0),
        (STOCK + UNSURE, [], 0),
        (STOCK + UNSURE, ["--strict"], 3),
        (STOCK + BAD, ["--tolerance", "6"], 0),
        (GOOD, [], 0),
        (GOOD, ["--strict"], 1),
        (STOCK, ["--strict"], 1),
        (STOCK + runs("other", [70], epochs=3), [], 1),
        (STOCK + GOOD + runs("other", [70], epochs=3), [], 0),
        (STOCK + GOOD + runs("other", [70], epochs=3), ["--strict"], 1),
    ],
)
def test_exit_status(tmp_path, results, options, status):
    assert main(["compare", save(tmp_path / "runs", results), "--output", str(tmp_path / "out"), *options]) == status
    assert (tmp_path / "out" / "comparison.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top1": "77,5"}, "top1='77,5'"),
        ({"top1": float("nan")}, "top1=nan"),
        ({"sparsity": 50}, "from 0 to 1"),
        ({"recipe": None}, "recipe=None"),
        ({"recipe": {"data.chance": "1%"}}, "data.chance='1%'"),
        ({"validation_top1": 101}, "validation_top1=101"),
        ({"macs": "4G"}, "macs='4G'"),
        ({"format_version": float("inf")}, "not a readable result"),
        ({"arm": "other"}, "arm='other'"),
        ({"format_version": 99}, "Upgrade"),
    ],
)
def test_a_bad_result_is_named(tmp_path, capsys, change, message):
    save(tmp_path, STOCK[:1])
    path = tmp_path / "run0" / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert main(["compare", str(tmp_path)]) == 1
    error = capsys.readouterr().err
    assert str(path) in error
    assert message in error


@pytest.mark.usefixtures("no_charts")
def test_every_report_says_that_a_released_baseline_on_class_folders_learnt_nothing(tmp_path):
    folder = save(tmp_path, runs("stock", [25.0], dataset="folder") + runs("mask", [25.0], dataset="folder"))
    save_checkpoint(tmp_path / "run0", {"network": {"classes": tuple("abcd")}})
    assert main(["compare", folder]) == 3
    for suffix in ("json", "md", "xml", "html"):
        report = (tmp_path / f"comparison.{suffix}").read_text(encoding="utf-8")
        assert "the baseline learnt nothing" in report
        assert "PASS" not in report


def test_bad_paths(tmp_path, capsys):
    assert main(["compare", str(tmp_path / "absent")]) == 1
    assert "does not exist" in capsys.readouterr().err
    assert main(["compare", str(tmp_path)]) == 1
    assert "holds no result.json" in capsys.readouterr().err
    folder = save(tmp_path, STOCK)
    assert main(["compare", folder, "--output", f"{folder}/run0/result.json"]) == 1
    assert "--output" in capsys.readouterr().err


def charts_of(results):
    return {chart.name: chart.figure.axes[0] for chart in draw_charts(compare(results).studies[0].rows)}


def lines_of(axes):
    return {label: line.get_xydata().tolist() for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}


def test_macs_and_validation_have_columns_only_where_there_are_some():
    assert not re.search("MACs|validation", words(compare(STOCK + GOOD)))
    comparison = compare(STOCK + runs("good", [77.0, 79.0], macs=999_600_000, validation_top1=80.5))
    assert "top-5 validation difference sparsity live MACs time" in words(comparison)
    assert "80.50 ± 0.00 -0.20 50.0% 1G 10.0 min" in words(comparison)
    for render in (as_html, as_latex, as_markdown):
        assert re.search(r"live MACs.*80\.50.*1G", render(comparison), re.DOTALL)
    stock, good = csv.DictReader(as_csv(comparison).splitlines())
    assert (stock["macs"], stock["difference"]) == ("", "")
    expected = {"top1": 78, "top1_sd": 2**0.5, "validation_top1": 80.5, "macs": 999_600_000, "difference": -0.2}
    assert {key: float(good[key]) for key in expected} == pytest.approx(expected)


def test_a_line_joins_the_sparsities_of_one_method():
    results = runs("st3_90", [70.0, 72.0], sparsity=0.9) + runs("st3_50", [77.0]) + runs("st3_50", [75.0], sparsity=0.7)
    results += runs("st3_80", [74.0], sparsity=0.8, kernel="sparse") + runs("nm_2_4", [76.0])
    axes = charts_of(STOCK + results + runs("_own", [60.0]))["sparsity"]
    lines = lines_of(axes)
    assert list(lines)[:2] == ["stock", "tolerance of 1"]
    assert dict(list(lines.items())[2:]) == {
        "st3": [[0.5, 77], [0.7, 75], [0.9, 71]],
        "st3_80": [[0.8, 74]],
        "nm_2_4": [[0.5, 76]],
        " _own": [[0.5, 60]],
    }
    bars = [bar for collection in axes.collections for bar in collection.get_segments() if len(bar)]
    assert len(bars) == 2  # the baseline's, and that of the only mask with several seeds
    np.testing.assert_allclose(bars[1], [[0.9, 71 - 2**0.5], [0.9, 71 + 2**0.5]])


@pytest.mark.parametrize("tolerance", [0.0, 3.0])
def test_the_sparsity_chart_shows_the_tolerance_and_does_not_magnify_noise(tolerance):
    axes = charts_of(runs("stock", [78.0]) + runs("good", [78.04], tolerance=tolerance))["sparsity"]
    assert {line.get_ydata()[0] for line in axes.lines if list(line.get_xdata()) == [0, 1]} == {78, 78 - tolerance}
    low, high = axes.get_ylim()
    assert low < 78 - tolerance
    assert high - low >= 2


def test_a_diverged_loss_leaves_a_gap():
    losses = [2.0, 1.0, float("nan"), 3e38, float("inf"), 1.5]
    history = [EpochRecord(epoch, loss, 1.0, 1.0, 1.0, 1.0, 1.0) for epoch, loss in enumerate(losses, 1)]
    axes = charts_of(runs("stock", [1.0], history=history))["train_loss"]
    np.testing.assert_equal(axes.lines[0].get_ydata(), [2, 1, np.nan, np.nan, np.nan, 1.5])
    assert axes.get_ylim() == pytest.approx((1, 2), abs=0.1)


@pytest.mark.parametrize(("figures", "charts"), [(0, 1), (2, 2)])
def test_the_page_of_a_long_sweep_says_how_to_get_its_later_charts(tmp_path, monkeypatch, figures, charts):
    monkeypatch.setattr("maskconv.cli.compare._RECIPES_WITH_CHARTS", 1)
    folder = save(tmp_path, [run for epochs in (1, 2) for run in runs("stock", [78.0], epochs=epochs, history=[])])
    assert main(["compare", folder, f"--figures={figures}"]) == 0
    page = (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert (page.count("<table"), page.count("<svg"), page.count("--figures 2")) == (2, charts, 2 - charts)
    assert len(list(tmp_path.glob("comparison-figures/*.png"))) == figures


@pytest.mark.usefixtures("no_charts")
def test_a_terminal_that_lacks_a_letter_gets_its_code(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    assert main(["compare", save(tmp_path, STOCK)]) == 0
    assert rb"78.10 \xb1 0.26" in shown.getvalue()


@pytest.mark.parametrize(
    ("name", "cell"),
    [("=1+1", "'=1+1"), (" @A1", "' @A1"), ("-a;+b", "'-a;'+b"), ("\t=1", r"\t=1"), ('a,"b"=c', 'a,"b"=c')],
)
def test_a_name_is_no_formula(name, cell):
    (line,) = csv.DictReader(
        as_csv(compare(runs(name, [70.0], dataset="+data", recipe={"model.name": None}))).splitlines()
    )
    assert (line["run"], line["method"], line["recipe"]) == (cell, cell, "'+data, 200 epochs")


def test_a_name_is_no_latex():
    table = as_latex(compare(runs("[a_b] 5% & $\\x{#}--^\n", [70.0], dataset="my_data")))
    assert r"{[}a\_b{]} 5\% \& \$\textbackslash{}x\{\#\}-{}-\textasciicircum{}\textbackslash{}n & 1 & 70.00" in table
    assert r"\caption{resnet50 on my\_data" in table


def test_equal_numbers_are_the_same_recipe():
    assert len(compare(STOCK + runs("good", [78.0], recipe={"augment.crop": 4.0})).studies) == 1


def own_result(output, sparsity=0.0, **changes):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 5, 2), torch.nn.Flatten(), torch.nn.Linear(45, 3))
    arguments = {"example_input": torch.zeros(1, 2, 4, 4), "mask": "stock", "seed": 0, "dataset": "../mine", "top1": 90}
    return save_result(output, maskconv.prune(model, sparsity) if sparsity else model, epochs=2, **arguments | changes)


def test_an_own_loop_writes_what_compare_reads(tmp_path):
    history = [{"train_loss": torch.tensor(2.0)}, {"train_loss": np.float32(1)}]
    for seed in np.arange(2):
        own_result(tmp_path, seed=seed, top1=torch.tensor(90.0))
        folder = own_result(tmp_path, 0.75, mask="mine_75", seed=seed, top1=np.float32(89.5), history=history)
    assert folder.parent == tmp_path
    comparison = compare(find_results([tmp_path])[0])
    stock, mine = comparison.rows
    assert (mine.status, mine.difference, mine.series.mean("sparsity")) == ("passed", -0.5, 0.75)
    assert (stock.series.mean("macs"), mine.series.mean("macs")) == (40 * 9 + 135, 10 * 9 + 135)
    assert "top-5" not in words(comparison)
    assert list(charts_of(find_results([tmp_path])[0])) == ["train_loss", "sparsity", "macs", "density"]
    assert "nan" not in as_html(comparison) + as_csv(comparison)


def test_an_own_loops_answers_give_the_noise_of_its_test_set(tmp_path):
    own_result(tmp_path, correct=torch.arange(20) >= 2)
    own_result(tmp_path, 0.5, mask="mine", top1=85, correct=[False] * 3 + [True] * 17)
    results = find_results([tmp_path])[0]
    assert {result.correct for result in results} == {"00" + "1" * 18, "000" + "1" * 17}
    assert compare(results).ok
    assert compare(results).rows[1].verdict.limited_by_images


def test_a_second_result_of_one_run_is_kept_beside_the_first(tmp_path):
    assert own_result(tmp_path) == own_result(tmp_path)
    with pytest.warns(UserWarning, match="holds another result"):
        own_result(tmp_path, top1=70)
    assert sorted(result.top1 for result in find_results([tmp_path])[0]) == [70, 90]


def test_a_second_sparsity_under_one_name_loses_nothing(tmp_path):
    assert own_result(tmp_path, 0.5, mask="mine") != own_result(tmp_path, 0.9, mask="mine")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top1": 120}, "top1=120, which should be from 0 to 100"),
        ({"example_input": torch.zeros(8, 2, 4, 4)}, "a batch of one"),
        ({"correct": [True, False]}, "50.00% right, but top1 is 90"),
        ({"correct": torch.tensor([3, 7])}, "one true or false"),
        ({"history": [{"loss": 1.0}]}, "'loss'"),
        ({"recipe": {"loss": object()}}, "Give its name"),
    ],
)
def test_a_bad_own_result_is_refused_and_not_written(tmp_path, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        own_result(tmp_path, **changes)
    assert list(tmp_path.iterdir()) == []


def test_the_third_arm_is_not_advised_for_a_mask_that_it_cannot_follow():
    gradual = [replace(run, treatment=run.treatment | {"mask.schedule": "gradual"}) for run in BAD]
    assert "reference=true" not in words(compare([*gradual, *STOCK]))

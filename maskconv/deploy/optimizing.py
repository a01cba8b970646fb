"""From a trained model to the fastest ONNX file within a budget of accuracy."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn

from maskconv.compression.samples import explaining_batches, for_model, sample_count
from maskconv.compression.study import studying
from maskconv.deploy.inputs import Inputs, deal, digest_of
from maskconv.deploy.judges import ByMetric, Judge, Metric, TopOne
from maskconv.deploy.outcome import Optimized
from maskconv.deploy.packages import require
from maskconv.deploy.release import MODEL, PAGE, WEIGHTS, Release
from maskconv.deploy.report import as_html
from maskconv.deploy.runtimes import RUNTIMES
from maskconv.deploy.search import Search
from maskconv.deploy.workshop import DENSE, Recipe, Workshop
from maskconv.surgery.convert import select_layers
from maskconv.utils.arguments import as_patterns, check_count
from maskconv.utils.calling import copy_model, tensors_in, unwrap
from maskconv.utils.examples import outputs_on
from maskconv.utils.files import StrPath


def optimize(
    model: nn.Module,
    batches: Iterable[Any],
    folder: StrPath,
    max_loss: float = 1.0,
    *,
    batch_size: int | None = None,
    runtime: str = "onnxruntime",
    metric: Metric | None = None,
    confirm: Metric | None = None,
    exclude: str | Iterable[str] = (),
    samples: int | None = None,
    other_files: Mapping[str, bytes] | None = None,
    progress: bool = True,
) -> Optimized:
    """Write the fastest ONNX file that loses at most `max_loss` points into `folder`. `model` is not changed.

    It tries the dense model and narrower ones, in float and int8, and times each file on this processor, with as many
    threads as torch uses. If none is faster within the budget, it gives the dense float file. The same call resumes an
    interrupted one, and a call with another `max_loss` builds on the files that are there.

    Args:
        batches: Inputs or (input, label) pairs in random order. A third fit, a third choose and a third confirm.
        max_loss: Points of top-1, or of `metric`. Without labels, the loss is an estimate, as in `estimate_loss`.
        batch_size: The size at which the files are timed. By default, that of the first batch.
        runtime: "onnxruntime" or "openvino".
        metric: For other tasks than classifying: gives the points of a module that stands for a file. Higher is better.
        confirm: A second such metric on other data, which only the chosen file has to pass.
        exclude: Names or glob patterns of layers that keep their channels and are not fitted.
        samples: How many inputs to take. By default 6,144 or 1 GB, but no fewer than `max_loss` needs.
        other_files: Contents by name, to put beside the file, as the command does with `model.json`.
    """
    _check(max_loss, runtime, metric, confirm)
    for name, count in (("batch_size", batch_size), ("samples", samples)):
        if count is not None:
            check_count(name, count)
    require(runtime)
    with studying(model):
        model, exclude = copy_model(unwrap(model)).float(), as_patterns(exclude)
        model.eval()
        select_layers(model, exclude, linear=True)  # refuses a pattern that matches nothing
        inputs = deal(model, batches, max_loss, batch_size, samples, judged=metric is None)
        _check_outputs(model, inputs, classifies=metric is None)
        weights = digest_of(tensors_in(model.state_dict()))
        release = Release(
            Path(folder).expanduser(), weights, f"{inputs.digest()} {runtime} {exclude}", other_files or ()
        )
        workshop = Workshop(model, inputs, release, runtime, exclude, progress)
        workshop.make(DENSE, DENSE)
        dense = workshop.path(DENSE)
        judge: Judge = TopOne(dense, runtime, inputs) if metric is None else ByMetric(dense, runtime, metric, confirm)
        search = Search(workshop, release, judge, runtime, inputs.timed, max_loss, progress)
        candidates = search.run()
    result = Optimized(
        path=release.path / MODEL,
        winner=candidates[search.winner],
        candidates=tuple(candidates.values()),
        max_loss=max_loss,
        runtime=runtime,
        batch_size=sample_count(inputs.timed),
        threads=torch.get_num_threads(),
        basis=judge.basis,
        notes=tuple(search.notes),
    )
    _publish(release, search.winner, {PAGE: as_html(result).encode(), **(other_files or {})})
    return result


def _check(max_loss: float, runtime: str, metric: Metric | None, confirm: Metric | None) -> None:
    if isinstance(max_loss, bool) or not isinstance(max_loss, Real) or not 0 < max_loss < math.inf:
        raise ValueError(
            f"max_loss={max_loss!r} must be a number of points above 0. For one percent of top-1, write 1."
        )
    if runtime not in RUNTIMES:
        raise ValueError(f"Unknown runtime {runtime!r}. Choose from {', '.join(RUNTIMES)}.")
    if not all(each is None or callable(each) for each in (metric, confirm)) or (confirm and not metric):
        raise TypeError("metric must be a function from a model to its points, and confirm a second one beside it.")


def _check_outputs(model: nn.Module, inputs: Inputs, classifies: bool) -> None:
    with explaining_batches():
        outputs = outputs_on(model, [for_model(inputs.example, model)])
    if classifies and not (len(outputs) == 1 and outputs[0].ndim == 2 and outputs[0].shape[1] > 1):
        raise ValueError(
            f"The model gives tensors of the shapes {[tuple(each.shape) for each in outputs]}, and not one row of "
            "logits for each input. Give a metric that scores it."
        )
    for labels in (part.labels for part in (inputs.choosing, inputs.confirming) if part.labels is not None):
        if len(strays := labels[(labels < 0) | (labels >= outputs[0].shape[1])]):
            raise ValueError(
                f"The model has {outputs[0].shape[1]} classes, counted from 0, and a label is {strays[0]}."
            )


def _publish(release: Release, winner: Recipe, files: Mapping[str, bytes]) -> None:
    release.remove(WEIGHTS)  # an earlier winner's would pass for this one's
    release.write(MODEL, (release.path / winner.file).read_bytes())
    if winner.cut:
        release.write(WEIGHTS, (release.path / winner.weights).read_bytes())
    for name, contents in files.items():
        release.write(name, contents)

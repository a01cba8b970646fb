"""A goal in time: the layers' own times share it out, and the whole model's time decides how far to go."""

import copy
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from maskconv.compression.calls import Intercepted, Operation
from maskconv.compression.goals import Goal, Left, OutOfReach
from maskconv.compression.samples import for_model, run
from maskconv.compression.study import Study
from maskconv.masks.make import Method
from maskconv.utils.calling import call

_TRIALS = 6
_CLOSE, _TOO_SLOW = 0.04, 0.87  # the miss that ends the search, and the share of the speed-up that must be reached
_RUNS, _SECONDS = 4, 0.2  # at least, for one time. The first run plans and compiles.


def less_time(study: Study, method: Method, speedup: float, build: Callable[[Goal], nn.Module]) -> Goal:
    """The goal under which the model from `build` runs the first batch `speedup` times as fast as the dense one."""
    total, price = (_sparse_prices if method.channels is None else _channel_prices)(study, method)
    goal = Goal(f"speedup={speedup}", 1 - 1 / speedup, total, price, linear=method.channels is not None)
    input, wanted = for_model(study.inputs[0], study.model), goal.share
    tried: dict[float, float] = {}  # the measured speed-up for each share of the estimate
    for _ in range(_TRIALS):
        try:
            model = build(goal)
        except OutOfReach as error:
            if not tried:
                raise
            if (goal := replace(goal, share=error.most * (1 - 1e-6))).share in tried:
                break
            model = build(goal)
        dense, pruned = _seconds([functools.partial(call, each, input) for each in (study.model, model)], method.device)
        tried[goal.share] = dense / pruned
        if abs(dense / pruned / speedup - 1) < _CLOSE:
            break
        goal = replace(goal, share=_next_share({share: 1 - 1 / ratio for share, ratio in tried.items()}, wanted))
    if max(tried.values()) < _TOO_SLOW * speedup:
        goal = replace(goal, share=wanted)
        goal.check((1 - 1 / max(tried.values())) * total)
    reached = [share for share, ratio in tried.items() if ratio >= _TOO_SLOW * speedup]
    return replace(goal, share=min(reached, key=lambda share: abs(math.log(tried[share] / speedup))))


def _next_share(savings: dict[float, float], wanted: float) -> float:
    """Between the nearest shares that saved too little and too much, or else further by what is missing."""
    low = max((share for share, saving in savings.items() if saving < wanted), default=0)
    missing = wanted - savings.get(low, 0)
    if not (above := [share for share in savings if share > low]):
        return low + 1.5 * missing
    return low + (min(above) - low) * missing / (savings[min(above)] - savings.get(low, 0))


def _channel_prices(study: Study, method: Method) -> tuple[float, Callable[[str, Left], float]]:
    """What runs between two layers, such as a norm and an activation, goes with the first one's output channels."""
    names = {id(study.model.get_submodule(name).weight): name for name in study.sites}
    runs: list[defaultdict[tuple[str | None, bool], float]] = []
    last = None

    def timed(operation: Operation) -> Any:
        nonlocal last
        last, start = names.get(id(operation.weight), last), _now(method.device)
        result = operation.run()
        runs[-1][last, id(operation.weight) in names] += _now(method.device) - start
        return result

    for _ in range(_RUNS):
        last = None
        runs.append(defaultdict(float))
        run(study.model, study.inputs[0], Intercepted(timed))
    best = defaultdict(float, {key: min(each[key] for each in runs) for key in runs[0]})
    return sum(best.values()), lambda name, left: (best[name, True] * left.inputs + best[name, False]) * left.outputs


def _sparse_prices(study: Study, method: Method) -> tuple[float, Callable[[str, Left], float]]:
    """Each layer is timed alone, on inputs like those that it gets, under a random mask of the pattern."""
    seen: dict[int, list[torch.Tensor]] = defaultdict(list)

    def note(operation: Operation) -> Any:
        if operation.weight is not None:
            seen[id(operation.weight)].append(torch.empty_like(operation.arguments["input"], device="meta"))
        return operation.run()

    run(study.model, study.inputs[0], Intercepted(note))

    @functools.cache
    def price(name: str, left: Left) -> float:
        inputs = [torch.randn_like(x, device=method.device) for x in seen[id(study.model.get_submodule(name).weight)]]
        layer: Any = copy.deepcopy(method.layers[name])
        layer.kernel = "auto"
        scores = method.pattern.pool(torch.rand_like(layer.weight, dtype=torch.float32), None, layer)
        layer.set_mask(method.pattern.select(scores, 1 - left.weights, layer) if left.weights < 1 else None)
        return _seconds([lambda: [layer(x) for x in inputs]], method.device, least=0)[0]

    input = for_model(study.inputs[0], study.model)
    return _seconds([lambda: call(study.model, input)], method.device)[0], price


def _seconds(works: list[Callable[[], object]], device: torch.device, least: float = _SECONDS) -> list[float]:
    """The best time of each, from runs that take turns."""
    times: list[list[float]] = [[] for _ in works]
    while len(times[0]) < _RUNS or sum(times[0]) < least:
        for work, taken in zip(works, times, strict=True):
            start = _now(device)
            work()
            taken.append(_now(device) - start)
    return list(map(min, times))


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()

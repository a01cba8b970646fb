"""Half of the channels of detectors, segmenters and 40 timm families, beside Torch-Pruning's own pruner.

All models have random weights and run on generated images. Times are CPU seconds. Exits with status 1 unless every
model ends within the limit, reloads and trains, and 90% of them lose 40% of their convolution weights.
"""

import argparse
import copy
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
import torch_pruning
from torch import Tensor, nn
from torchvision.models import detection, segmentation

import maskconv
from maskconv.utils.calling import tensors_in

LIMIT, LEAST_REMOVED, LEAST_MODELS = 30, 0.4, 0.9
TIMM = """
    convmixer_768_32 convnext_atto cs3darknet_focus_s cspresnet50 densenet121 dla34 dpn68 ecaresnet26t efficientnet_b0
    ese_vovnet19b_dw fbnetc_100 gcresnext26ts gernet_s ghostnet_050 hardcorenas_a hgnetv2_b0 hrnet_w18_small
    inception_next_atto inception_v3 lcnet_050 legacy_xception mixnet_s mnasnet_small mobilenetv2_050
    mobilenetv3_small_050 mobilenetv4_conv_small mobileone_s0 mobilevit_xxs nf_regnet_b0 regnety_002 repghostnet_050
    repvgg_a0 res2net50_48w_2s resnest14d resnet18 resnetv2_50 rexnet_100 selecsls42 skresnet18 starnet_s050
""".split()  # noqa: SIM905


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    size: int
    heads: tuple[str, ...] = ()  # the modules whose outputs Torch-Pruning is told to keep
    detects: bool = False


def unit(inputs: int, outputs: int, size: int, norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding="same", bias=False), norm(outputs), nn.SiLU())


class YoloBlock(nn.Module):
    """Half of the channels pass through a chain of bottlenecks, and every stage of it is concatenated."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem, self.enter = unit(3, 2 * width, 3), unit(2 * width, 2 * width, 1)
        self.chain = nn.ModuleList(nn.Sequential(unit(width, width, 3), unit(width, width, 3)) for _ in range(2))
        self.leave, self.head = unit(4 * width, 2 * width, 1), nn.Conv2d(2 * width, 10, 1)

    def forward(self, images: Tensor) -> Tensor:
        stages = list(self.enter(self.stem(images)).chunk(2, 1))
        for bottleneck in self.chain:
            stages.append(stages[-1] + bottleneck(stages[-1]))
        return self.head(self.leave(torch.cat(stages, 1)))


class GroupNormUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            norm = partial(nn.GroupNorm, 8)
            return nn.Sequential(unit(inputs, outputs, 3, norm), unit(outputs, outputs, 3, norm))

        self.down = nn.ModuleList([block(3, 32), block(32, 64), block(64, 128)])
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in (64, 32))
        self.up = nn.ModuleList(block(2 * width, width) for width in (64, 32))
        self.head = nn.Conv2d(32, 10, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = [self.down[0](images)]
        for block in self.down[1:]:
            maps.append(block(nn.functional.max_pool2d(maps[-1], 2)))
        x = maps.pop()
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([widen(x), maps.pop()], 1))
        return self.head(x)


def cases(size: int) -> dict[str, Case]:
    untrained = {"weights_backbone": None, "num_classes": 10}
    sized = {**untrained, "min_size": size, "max_size": size}
    dense_heads = ("*.cls_logits", "*.bbox_reg", "*.bbox_ctrness")
    region_heads = ("rpn.head.cls_logits", "rpn.head.bbox_pred", "backbone.fpn", "roi_heads")
    found = {
        "Faster R-CNN": Case(partial(detection.fasterrcnn_resnet50_fpn, **sized), size, region_heads, True),
        "RetinaNet": Case(partial(detection.retinanet_resnet50_fpn, **sized), size, dense_heads, True),
        "SSDLite": Case(partial(detection.ssdlite320_mobilenet_v3_large, **untrained), 320, ("head",), True),
        "FCOS": Case(partial(detection.fcos_resnet50_fpn, **sized), size, dense_heads, True),
        "DeepLabV3": Case(partial(segmentation.deeplabv3_resnet50, aux_loss=True, **untrained), 96, ("*classifier.4",)),
        "YOLO block": Case(YoloBlock, 64, ("head",)),
        "GroupNorm U-Net": Case(GroupNormUNet, 64, ("head",)),
    }
    return found | {name: Case(partial(timm.create_model, name, num_classes=10), 96) for name in TIMM}


def by_maskconv(model: nn.Module, example: Any) -> nn.Module:
    return maskconv.shrink(maskconv.prune(model, 0.5, pattern="channel", example_input=example), example)


def by_torch_pruning(model: Any, example: Any, case: Case) -> nn.Module:
    heads = [m for name, m in model.named_modules() if any(fnmatchcase(name, head) for head in case.heads)]
    torch_pruning.pruner.BasePruner(
        model,
        example,
        torch_pruning.importance.GroupMagnitudeImportance(),
        pruning_ratio=0.5,
        ignored_layers=heads or [model.get_classifier()],
        forward_fn=lambda model, example: model(example),
    ).step()
    return model


class _TooLong(BaseException):
    pass


@contextmanager
def limited() -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise _TooLong

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, LIMIT)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def conv_weights(model: nn.Module) -> int:
    return sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d))


def train_step(model: nn.Module, case: Case) -> None:
    images = torch.rand(2, 3, case.size, case.size)
    target = {"boxes": torch.tensor([[8.0, 8.0, 72.0, 88.0]]), "labels": torch.tensor([1])}
    model.train()
    outputs = model(list(images), [target] * 2) if case.detects else model(images)
    torch.stack([output.square().mean() for output in tensors_in(outputs)]).sum().backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    if not (all(gradient.isfinite().all() for gradient in gradients) and any(map(torch.any, gradients))):
        raise ArithmeticError("the gradients are zero or not finite")
    torch.optim.SGD(model.parameters(), lr=1e-3).step()


def measure(case: Case, model: nn.Module, ours: bool) -> tuple[float | None, str]:
    """The share of the convolution weights removed, or None after a failure, and the table's cells."""
    image = torch.rand(3, case.size, case.size)
    example, pruned = [image] if case.detects else image[None], copy.deepcopy(model)
    start, stage = time.process_time(), "prune"
    try:
        with limited():
            small = by_maskconv(pruned, example) if ours else by_torch_pruning(pruned, example, case)
        seconds = time.process_time() - start
        if ours:
            stage = "reload"
            loaded = maskconv.load_shrunk(copy.deepcopy(model), small.state_dict())
            with torch.no_grad():
                torch.testing.assert_close(loaded(example), small(example), rtol=0, atol=0)
            small = loaded
        stage = "train"
        train_step(small, case)
    except _TooLong:
        return None, f"does not end | over {LIMIT}"
    except Exception as error:
        print(f"Fails to {stage}: {error!r:.200}", file=sys.stderr)
        return None, f"fails to {stage} | "
    removed = 1 - conv_weights(small) / conv_weights(model)
    return removed, f"{removed:.0%} | {seconds:.1f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names from the table, or any of timm's; by default the whole table")
    parser.add_argument("--detector-size", type=int, default=224, help="of the images; torchvision's default is 800")
    parser.add_argument("--alone", action="store_true", help="leave Torch-Pruning out")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    known = cases(arguments.detector_size)
    tools = ["maskconv"] if arguments.alone else ["maskconv", "Torch-Pruning"]
    shares: dict[str, list[float | None]] = {tool: [] for tool in tools}
    print("| Model |", *(f"{tool}: removed | Seconds |" for tool in tools))
    print("| --- " * (1 + 2 * len(tools)) + "|")
    for name in arguments.models or known:
        torch.manual_seed(0)
        case = known.get(name) or Case(partial(timm.create_model, name, num_classes=10), 96)
        model, cells = case.build().eval(), [name]
        for tool in tools:
            removed, text = measure(case, model, ours=tool == "maskconv")
            shares[tool].append(removed)
            cells.append(text)
        print(f"| {' | '.join(cells)} |", flush=True)

    print()
    enough = {tool: sum((share or 0) >= LEAST_REMOVED for share in found) for tool, found in shares.items()}
    for tool, found in shares.items():
        print(f"{tool}: {enough[tool]} of {len(found)} lose {LEAST_REMOVED:.0%} or more, and {found.count(None)} fail.")
    return int(None in shares["maskconv"] or enough["maskconv"] < LEAST_MODELS * len(shares["maskconv"]))


if __name__ == "__main__":
    sys.exit(main())

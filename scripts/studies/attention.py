"""Pretrained DINOv2-small and DETR without 25% of their MACs and without training, beside Torch-Pruning.

The images are CIFAR-100's, enlarged: single ones at 112 pixels for DINOv2, and 2×2 mosaics at 192 for DETR. Both tools
get training images, and their ONNX files are compared with the dense one on test images. Times are CPU seconds on one
thread, interleaved. Repeat the command to resume.
"""

import argparse
import copy
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch_pruning
import transformers
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou
from torchvision.transforms.functional import normalize
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import maskconv
from maskconv.data import load_dataset
from maskconv.deploy.runtimes import OnnxModel
from maskconv.deploy.saving import save_onnx
from maskconv.masks.probe import random_projection
from maskconv.utils.files import save_tensors, write_text

MACS, BATCH = 0.25, 8
Scores = dict[str, float]
"""In percent. The first one chooses among Torch-Pruning's settings."""


class Embedder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.model(images).pooler_output]


class Detector(nn.Module):
    """With stock batch norms in place of the frozen ones, since Torch-Pruning knows only those."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        for name, frozen in list(self.named_modules()):
            if isinstance(frozen, DetrFrozenBatchNorm2d):
                self.set_submodule(name, norm := nn.BatchNorm2d(len(frozen.weight)))
                norm.load_state_dict(frozen.state_dict(), strict=False)
        self.requires_grad_()

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = self.model(images)
        return [outputs.logits, outputs.pred_boxes]


def embeddings_agree(found: list[Tensor], dense: list[Tensor]) -> Scores:
    """The second score asks whether an image's new embedding finds its own among all the dense ones."""
    similarity = F.normalize(found[0]) @ F.normalize(dense[0]).T
    finds_itself = similarity.argmax(1) == torch.arange(len(similarity))
    return {"Cosine": 100 * float(similarity.diag().mean()), "Finds itself": 100 * float(finds_itself.float().mean())}


def detections_agree(found: list[Tensor], dense: list[Tensor]) -> Scores:
    """Detections above 0.5 match one to one if they have the same class and an IoU of 0.5."""

    def detections(logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        scores, labels = logits.softmax(1)[:, :-1].max(1)
        return labels[scores > 0.5], box_convert(boxes[scores > 0.5], "cxcywh", "xyxy")

    matches = ours = theirs = 0
    for (labels, boxes), (wanted, places) in zip(map(detections, *found), map(detections, *dense), strict=True):
        fits = ((labels[:, None] == wanted) & (box_iou(boxes, places) >= 0.5)).numpy()
        matches += int(fits[linear_sum_assignment(fits, maximize=True)].sum())
        ours, theirs = ours + len(labels), theirs + len(wanted)
    shares = {"F1": 2 * matches / (ours + theirs), "Recall": matches / theirs, "Precision": matches / max(ours, 1)}
    return {name: 100 * share for name, share in shares.items()} | {"Of detections": theirs}


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    size: int
    tiles: int  # along each side
    samples: int  # to calibrate, and as many to judge
    agree: Callable[[list[Tensor], list[Tensor]], Scores]
    heads: tuple[float, ...]  # the shares that Torch-Pruning tries. DETR's heads hold few of its MACs.


CASES = {
    "DINOv2": Case(Embedder, 112, 1, 256, embeddings_agree, (0, MACS)),
    "DETR": Case(Detector, 192, 2, 128, detections_agree, (0,)),
}
# The ends of the names of the layers that write the outputs or the stream under the layer norms.
KEPT = ("projection", "o_proj", "fc2", "classifier", "predictor.layers.2")


def batches_of(pixels: Tensor, case: Case) -> list[Tensor]:
    order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0))[: case.samples * case.tiles**2]
    tiles = F.interpolate(pixels[order] / 255, case.size // case.tiles, mode="bicubic").clamp(0, 1)
    images = tiles.unflatten(0, (-1, case.tiles, case.tiles)).permute(0, 3, 1, 4, 2, 5).reshape(-1, 3, *[case.size] * 2)
    return list(normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]).split(BATCH))


@torch.no_grad()
def outputs(model: nn.Module, batches: list[Tensor]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*map(model.eval(), batches), strict=True)]


def by_maskconv(model: nn.Module, batches: list[Tensor], case: Case) -> tuple[nn.Module, str]:
    maskconv.compress(model, batches, macs=MACS, pattern="channel", linear=True)
    return maskconv.shrink(model, batches[0][:1]), ""


def by_torch_pruning(model: nn.Module, batches: list[Tensor], case: Case) -> tuple[nn.Module, str]:
    """The best of its settings on some of the calibration images. It cuts where maskconv may."""
    judged, best = batches[-2:], (-1.0, model, "")
    dense = outputs(model, judged)
    # There are no labels, so the gradient for Taylor's importance is that of a random projection.
    random_projection(model(batches[0]), torch.Generator().manual_seed(0)).backward()
    has_norms = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    for importance, ranking, heads in product(["Magnitude", "Taylor"], ["uniform", "global"], case.heads):
        small = _cut_to_goal(model, batches[0][:1], importance, ranking == "global", heads)
        for renewed in [False, True][: 1 + has_norms]:
            if renewed:
                maskconv.recalibrate(small := copy.deepcopy(small), batches[:4])
            score = next(iter(case.agree(outputs(small, judged), dense).values()))
            setting = f"({importance}, {ranking}, {heads:.0%} of heads{', new statistics' * renewed})"
            print(f"{score:.1f} {setting}", file=sys.stderr)
            best = max(best, (score, small, setting), key=lambda result: result[0])
    return best[1:]


def _cut_to_goal(model: nn.Module, example: Tensor, importance: str, everywhere: bool, heads: float) -> nn.Module:
    """A copy without that share of the heads, and with the least ratio of the other widths that reaches the goal."""
    allowed = (1 - MACS) * maskconv.summary(model, example).macs

    def cut(ratio: float) -> nn.Module:
        small = copy.deepcopy(model)
        for ours, theirs in zip(small.parameters(), model.parameters(), strict=True):
            ours.grad = theirs.grad
        attentions: list[Any] = [module for module in small.modules() if hasattr(module, "q_proj")]
        layers = [layer for attention in attentions for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
        kept = [module for name, module in small.named_modules() if name.endswith(KEPT)]
        torch_pruning.pruner.BasePruner(
            small,
            example,
            getattr(torch_pruning.importance, f"Group{importance}Importance")(),
            global_pruning=everywhere,
            pruning_ratio=ratio,
            round_to=8,
            head_pruning_ratio=heads,
            num_heads={layer: layer.out_features // attentions[0].head_dim for layer in layers},
            prune_num_heads=True,
            prune_head_dims=False,
            ignored_layers=kept if heads else kept + layers,
        ).step()
        return small

    low, high, best = 0.0, 0.64, None
    for _ in range(6):
        if maskconv.summary(small := cut(middle := (low + high) / 2), example).macs <= allowed:
            high, best = middle, small
        else:
            low = middle
    return cut(high) if best is None else best


def speedups(files: dict[str, OnnxModel], batch: Tensor) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in files}
    for _, (name, file) in product(range(15), files.items()):
        start = time.process_time()
        file(batch)
        seconds[name].append(time.process_time() - start)
    return {
        name: statistics.median(a / b for a, b in zip(seconds["Dense"], own, strict=True))
        for name, own in seconds.items()
    }


def study(name: str, train: Tensor, test: Tensor, folder: Path) -> None:
    case = CASES[name]
    calibration, unseen = batches_of(train, case), batches_of(test, case)
    tools = {"Dense": lambda model, *_: (model, ""), "Torch-Pruning": by_torch_pruning, "maskconv": by_maskconv}
    records, files, results = {}, {}, {}
    for tool, method in tools.items():
        record = folder / f"{name}-{tool}.json"
        if not record.exists():
            model, start = case.build().eval(), time.process_time()
            small, setting = method(model, calibration, case)
            minutes, macs = (time.process_time() - start) / 60, maskconv.summary(small, unseen[0][:1]).macs
            save_onnx(small, unseen[0][:2], record.with_suffix(".onnx"))
            save_tensors(record.with_suffix(".pt"), outputs(OnnxModel(record.with_suffix(".onnx")), unseen))
            write_text(record, json.dumps({"minutes": minutes, "macs": macs, "setting": setting}))
        records[tool], files[tool] = json.loads(record.read_bytes()), OnnxModel(record.with_suffix(".onnx"))
        results[tool] = torch.load(record.with_suffix(".pt"), weights_only=True)
    speeds = speedups(files, unseen[0][:1])
    for tool, found in records.items():
        scores = ", ".join(f"{key} {value:.1f}" for key, value in case.agree(results[tool], results["Dense"]).items())
        removed = 1 - found["macs"] / records["Dense"]["macs"]
        cells = [name, f"{tool} {found['setting']}", f"{removed:.1%}", scores, f"{speeds[tool]:.2f}×"]
        print(f"| {' | '.join(cells)} | {found['minutes']:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--root", help="as data.root")
    parser.add_argument("--output", type=Path, default=Path("runs/transformers"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    options.output.mkdir(parents=True, exist_ok=True)
    dataset = load_dataset("cifar100", options.root)
    print("| Model | Tool | MACs removed | Agreement | Speed | Minutes |\n" + "| --- " * 6 + "|")
    for name in [options.only] if options.only else CASES:
        study(name, dataset.train.images, dataset.test.images, options.output)


if __name__ == "__main__":
    main()

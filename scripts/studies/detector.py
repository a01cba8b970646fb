"""`optimize` with a metric: a small detector, trained here on generated images of squares, rings and crosses."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation, batched_nms, box_convert, box_iou, sigmoid_focal_loss

import maskconv
from maskconv.utils.files import save_tensors

SIDE, STRIDE, KINDS, OBJECTS = 64, 8, 3, 2
CELLS = SIDE // STRIDE


class Detector(nn.Module):
    """For each cell of a grid: the score of each kind, and a box in pixels as its centre and size."""

    def __init__(self) -> None:
        super().__init__()
        widths = [(3, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1), (64, 64, 1)]
        self.body = nn.Sequential(*(Conv2dNormActivation(a, b, stride=stride) for a, b, stride in widths))
        self.scores, self.boxes = nn.Conv2d(64, KINDS, 1), nn.Conv2d(64, 4, 1)
        self.register_buffer("corners", torch.cartesian_prod(torch.arange(CELLS), torch.arange(CELLS)).flip(1).float())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.body(images)
        scores, boxes = (head(features).flatten(2).mT for head in (self.scores, self.boxes))
        boxes = torch.cat([boxes[..., :2] + self.get_buffer("corners"), boxes[..., 2:] + 2], -1)
        return {"logits": scores - 3, "boxes": STRIDE * boxes}


def scenes(count: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Noisy images, and the kinds and boxes of their objects."""
    generator = torch.Generator().manual_seed(seed)
    rand = functools.partial(torch.rand, generator=generator)
    kinds = torch.randint(KINDS, (count, OBJECTS), generator=generator)
    centres, sizes = 8 + (SIDE - 16) * rand(count, OBJECTS, 2), 10 + 12 * rand(count, OBJECTS, 1)
    x, y = ((torch.arange(SIDE) - centres[..., axis, None]).abs() * 2 / sizes for axis in (0, 1))
    x, y = x[..., None, :], y[..., None]
    square = (x < 1) & (y < 1)
    shapes = torch.stack([square, (x.hypot(y) - 0.8).abs() < 0.2, square & ((x < 0.3) | (y < 0.3))], 2)
    drawn = shapes.take_along_dim(kinds[..., None, None, None], 2) * (0.5 + rand(count, OBJECTS, 3, 1, 1))
    images = drawn.amax(1) + 0.4 * torch.randn(count, 3, SIDE, SIDE, generator=generator)
    return images, kinds, torch.cat([centres, sizes, sizes], -1)


def train(model: Detector, steps: int = 400) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(steps):
        images, kinds, boxes = scenes(32, seed=100 + step)
        found, rows = model(images), torch.arange(len(images))[:, None]
        cells = (boxes[..., 1] // STRIDE * CELLS + boxes[..., 0] // STRIDE).long()
        wanted = torch.zeros_like(found["logits"]).index_put_((rows, cells, kinds), torch.tensor(1.0))
        loss = sigmoid_focal_loss(found["logits"], wanted, reduction="sum") / kinds.numel()
        optimizer.zero_grad()
        (loss + F.l1_loss(found["boxes"][rows, cells], boxes) / STRIDE).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def average_precision(seed: int, predict: Callable[[Tensor], dict[str, Tensor]]) -> float:
    """In percent, at an overlap of 0.5, over all kinds together."""
    images, kinds, boxes = scenes(500, seed)
    found, scored = predict(images), []
    corners, truths = (box_convert(each, "cxcywh", "xyxy") for each in (found["boxes"], boxes))
    for logits, proposed, truth, true_kinds in zip(found["logits"], corners, truths, kinds, strict=True):
        scores, guesses = logits.max(1)
        kept = batched_nms(proposed, scores, guesses, 0.4)[:10]
        matches = (box_iou(proposed[kept], truth) > 0.5) & (guesses[kept, None] == true_kinds)
        hits = (matches & (matches.cumsum(0) == 1)).any(1)  # an object counts once
        scored.append(torch.stack([scores[kept], hits.float()]))
    scores, hits = torch.cat(scored, 1)
    hits = hits[scores.argsort(descending=True)]
    return 100 * float((hits * hits.cumsum(0) / torch.arange(1, len(hits) + 1)).sum()) / kinds.numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/detector"))
    output = parser.parse_args().output
    torch.manual_seed(0)
    model = Detector()
    if not (weights := output / "detector.pt").exists():
        train(model)
        save_tensors(weights, model.state_dict())
    model.load_state_dict(torch.load(weights, weights_only=True))
    metric, confirm = (functools.partial(average_precision, seed) for seed in (1, 2))
    batches = scenes(1024, seed=0)[0].split(64)
    print(maskconv.optimize(model, batches, output / "release", max_loss=1, metric=metric, confirm=confirm))


if __name__ == "__main__":
    main()

"""The study's data: generated drawings, so that it runs offline. Accuracy on them says nothing about real images."""

import random

from PIL import Image, ImageDraw
from torch.utils.data import Dataset

SIDE = 64


class Shapes(Dataset[tuple[Image.Image, int]]):
    classes = ("disc", "ring", "square", "frame", "triangle", "cross")
    generated = True  # tables and figures then say so; leave it out for real images

    def __init__(self, count: int, seed: int) -> None:
        self.targets = [index % len(self.classes) for index in range(count)]
        self.seed = seed

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        draws, label = random.Random(f"{self.seed} {index}"), self.targets[index]
        paper, ink = (tuple(draws.randrange(low, low + 110) for _ in "RGB") for low in (0, 145))
        radius = draws.randint(12, 22)
        x, y = (draws.randint(radius, SIDE - radius) for _ in "xy")
        left, top, right, bottom = box = x - radius, y - radius, x + radius, y + radius

        image = Image.new("RGB", (SIDE, SIDE), paper)
        pen = ImageDraw.Draw(image)
        for _ in range(3):  # scribbles, without which every network gets all images right
            pen.line([draws.randrange(SIDE) for _ in range(4)], ink, width=3)
        match self.classes[label]:
            case "disc":
                pen.ellipse(box, ink)
            case "ring":
                pen.ellipse(box, outline=ink, width=5)
            case "square":
                pen.rectangle(box, ink)
            case "frame":
                pen.rectangle(box, outline=ink, width=5)
            case "triangle":
                pen.polygon([(left, bottom), (x, top), (right, bottom)], ink)
            case "cross":
                pen.line(box, ink, width=5)
                pen.line((left, bottom, right, top), ink, width=5)
        return image, label


def load() -> tuple[Shapes, Shapes]:
    return Shapes(1200, seed=0), Shapes(600, seed=1)

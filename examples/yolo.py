"""Take an Ultralytics detector, such as YOLOv8n or YOLO11n, through compress, shrink, its trainer and its ONNX export.

    python examples/yolo.py best.pt data.yaml --macs 0.25

The model must have the classes of the data set. Install `ultralytics` yourself: its licence is the AGPL.
"""

import argparse

from torch.utils.data import DataLoader
from ultralytics import YOLO
from ultralytics.data import YOLODataset
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.modules import C2f

import maskconv

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--macs", type=float, default=0.25, help="the share to remove")
parser.add_argument("--size", type=int, default=640)
parser.add_argument("--epochs", type=int, default=10)

if __name__ == "__main__":
    options = parser.parse_args()
    settings = {"model": options.model, "data": options.data, "imgsz": options.size, "epochs": options.epochs}
    trainer = DetectionTrainer(overrides=settings | {"plots": False})
    images = YOLODataset(trainer.data["train"], imgsz=options.size, augment=False, data=trainer.data)
    loader = DataLoader(images, batch_size=4, shuffle=True, collate_fn=images.collate_fn)
    batches = (batch["img"] / 255 for batch in loader)

    # The box decoder is a convolution whose weights are the numbers 0 to 15.
    model = YOLO(options.model).model.eval()
    maskconv.compress(model, batches, macs=options.macs, pattern="channel", exclude="*.dfl")
    small = maskconv.shrink(model, images[0]["img"][None] / 255)
    for block in small.modules():
        if isinstance(block, C2f):  # only the exporter splits by this number, so `shrink` never sees it used
            block.c = block.cv1.conv.out_channels // 2

    # `YOLO.train` would build the full width again from the YAML file. A trainer takes a module as it is.
    trainer.model = small
    trainer.train()
    print(YOLO(trainer.best).export(format="onnx", imgsz=options.size, simplify=False))

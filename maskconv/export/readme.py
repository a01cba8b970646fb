"""The README of an export: how to prepare an image, build the network and load each file."""

import inspect
from collections.abc import Collection

from torch import nn

from maskconv.export.onnx_files import INPUT, OUTPUT
from maskconv.export.trained import TrainedRun
from maskconv.models import cifar_resnet

_START = """\
# {name} for {classes} classes

`model.json` has the class names in the order of the logits, the preprocessing, and how far each file's logits were
from the trained model's. Run the code below in this folder.

## Preparing an image

```python
import json
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms import v2

info = json.loads(Path("model.json").read_bytes())
preprocess = v2.Compose([
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Resize(info["input_size"][1:]),
    v2.Normalize(info["mean"], info["std"]),
])
image = Image.new("RGB", (64, 64), "teal")  # or Image.open(path).convert("RGB")
images = preprocess(image).unsqueeze(0)
```
"""

_BUILD = """\
## Building the network

```python
{imports}


def build():
    {body}
    return model.eval()
```
"""

_ONNX = f"""\
```python
import onnxruntime

logits = onnxruntime.InferenceSession("{{file}}").run(["{OUTPUT}"], {{{{"{INPUT}": images.numpy()}}}})[0]
print(info["classes"][logits.argmax()])
```
"""

_TORCH = """\
```python
{load}
logits = model(images)
print(info["classes"][logits.argmax()])
```
"""

# For each file: what it is, and for PyTorch's, the code that loads it.
_FILES = {
    "state_dict.pt": (
        "The stock weights, with zeros where they were pruned. It loads without maskconv.",
        'model = build()\nmodel.load_state_dict(torch.load("state_dict.pt", weights_only=True))',
    ),
    "compact.pt": (
        "The live weights and one bit for each position.",
        'import maskconv\n\nmodel = build()\nmodel.load_state_dict(maskconv.load_compact("compact.pt"))',
    ),
    "shrunk.pt": (
        "The weights of a narrower network with the same outputs.",
        'import maskconv\n\nmodel = maskconv.load_shrunk(build(), torch.load("shrunk.pt", weights_only=True))',
    ),
    "model.onnx": ("The whole network, for any batch size.", None),
    "shrunk.onnx": ("The narrower network, for any batch size.", None),
}


def usage_files(run: TrainedRun, written: Collection[str]) -> dict[str, str]:
    """The text files that go beside the `written` ones, by name."""
    files = [(file, text, load) for file, (text, load) in _FILES.items() if file in written]
    sections = [_START.format(name=run.model_name, classes=len(run.classes))]
    if any(load for _, _, load in files):
        sections.append(_how_to_build(run))
    for file, text, load in files:
        sections.append(f"## {file}\n\n{text}\n\n{_TORCH.format(load=load) if load else _ONNX.format(file=file)}")
    texts = {"README.md": "\n".join(sections)}
    if run.model_name in cifar_resnet.BLOCKS_PER_STAGE:  # torchvision has no such network
        texts["cifar_resnet.py"] = inspect.getsource(cifar_resnet)
    return texts


def _how_to_build(run: TrainedRun) -> str:
    if blocks := cifar_resnet.BLOCKS_PER_STAGE.get(run.model_name):
        body = f"model = CifarResNet(blocks={blocks}, classes={len(run.classes)})"
        return _BUILD.format(imports="from cifar_resnet import CifarResNet", body=body)
    options = ", aux_logits=False, init_weights=False" if hasattr(run.model, "aux_logits") else ""
    lines = [f"model = torchvision.models.{run.model_name}(num_classes={len(run.classes)}{options})"]
    if run.stem == "cifar":
        modules = dict(run.model.named_modules())
        name, first = next((name, layer) for name, layer in modules.items() if isinstance(layer, nn.Conv2d))
        stem = f"nn.Conv2d(3, {first.out_channels}, 3, padding=1, bias={first.bias is not None})"
        lines.append(f'model.set_submodule("{name}", {stem})  # the CIFAR stem')
        pools = [name for name, layer in modules.items() if isinstance(layer, nn.Identity)]
        lines += [f'model.set_submodule("{name}", nn.Identity())' for name in pools]
    return _BUILD.format(imports="import torchvision\nfrom torch import nn", body="\n    ".join(lines))

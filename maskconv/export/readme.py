"""The README of an export: how to prepare an image, build the network and load each file."""

import inspect
import os
from collections.abc import Collection
from pathlib import Path

from torch import nn

from maskconv.config.names import is_own
from maskconv.data import Preprocessing
from maskconv.data.decoding.steps import TO_FLOATS
from maskconv.deploy.saving import INPUT, OUTPUT
from maskconv.export.trained import TrainedRun, is_narrower
from maskconv.models import cifar_resnet, has_stems

_START = """\
# {name} for {classes} classes

`model.json` has the class names in the order of the logits, the preprocessing, and how far each file's logits were
from the trained model's. Run the code below in this folder.

## Preparing an image

{advice}

```python
import json
from pathlib import Path

{imports}

info = json.loads(Path("model.json").read_bytes())
{steps}
```
"""

_FROM_FILES = """\
These are the steps that the test images took in training.
With maskconv installed, `maskconv predict FILE IMAGES...` does all of this for any file here."""

_FROM_TENSORS = """\
This model was trained on tensors that its own Dataset prepared. Prepare an image as that Dataset does, and divide it
by 255 if it is uint8. Repeat a grey image's channel three times."""

_FROM_PIXELS = """\
This model was trained on images that its own Dataset resized or cropped. Do that to an image as the Dataset does, and
give its pixels in 0..1, not yet normalised. Repeat a grey image's channel three times."""

_LOAD_FILE = """\
import importlib.machinery
import importlib.util
import sys

sys.path[:0] = {places!r}  # where its code was at the export
loader = importlib.machinery.SourceFileLoader({module!r}, {file!r})
code = sys.modules[loader.name] = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
loader.exec_module(code)"""

_BUILD = """\
## Building the network
{notes}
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

# A run that started from a shrunk model is narrower than the network that `build` gives.
_NARROW_FILES = {
    "state_dict.pt": (
        "The stock weights of a narrower network, with zeros where they were pruned.",
        'import maskconv\n\nmodel = maskconv.load_shrunk(build(), torch.load("state_dict.pt", weights_only=True))',
    ),
    "compact.pt": (
        "The live weights of a narrower network, and one bit for each position.",
        'import maskconv\n\nmodel = maskconv.load_shrunk(build(), maskconv.load_compact("compact.pt"))',
    ),
}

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
    "int8.onnx": ("The network in int8, for any batch size. Its answers differ a little from the others'.", None),
}


def usage_files(run: TrainedRun, written: Collection[str], output: Path = Path()) -> dict[str, str]:
    """The text files that go beside the `written` ones in `output`, by name."""
    sections, files = [_how_to_prepare(run)], _FILES
    if any(_FILES[file][1] for file in written if file in _FILES):
        full = run.build()
        sections.append(_how_to_build(run, full, output))
        files = _FILES | _NARROW_FILES if is_narrower(run.model.state_dict(), full) else _FILES
    for file, (text, load) in files.items():
        if file in written:
            sections.append(f"## {file}\n\n{text}\n\n{_TORCH.format(load=load) if load else _ONNX.format(file=file)}")
    texts = {"README.md": "\n".join(sections)}
    if run.model_name in cifar_resnet.BLOCKS_PER_STAGE:  # torchvision has no such network
        texts["cifar_resnet.py"] = inspect.getsource(cifar_resnet)
    return texts


def _how_to_prepare(run: TrainedRun) -> str:
    """`Preprocessing`, spelt out for those who have no maskconv."""
    steps, side = run.preprocessing, run.preprocessing.decoded_size
    if steps.from_files:
        imports = "import numpy as np\nimport torch\nfrom PIL import Image, ImageOps"
        imports += "\nfrom torchvision import transforms" * bool(steps.steps)
        lines = _to_square(steps)
        if side != steps.image_size:
            lines.append(_resize("pixels", steps.image_size, ", antialias=True"))
    else:
        imports, lines = "import torch", [f"values = torch.zeros(1, 3, {side}, {side})  # put your image here"]
    lines += [
        'mean, std = (torch.tensor(info[key]).view(3, 1, 1) for key in ("mean", "std"))',
        f"images = ({'pixels / 255' if steps.from_files else 'values'} - mean) / std.clamp(min=1 / 255)",
    ]
    if steps.resize:
        lines.append(_resize("images", steps.resize))
    advice = _FROM_FILES if steps.from_files else _FROM_PIXELS if steps.from_pixels else _FROM_TENSORS
    parts = {"name": run.model_name, "classes": len(run.classes), "advice": advice, "imports": imports}
    return _START.format(**parts, steps="\n".join(lines))


def _to_square(steps: Preprocessing) -> list[str]:
    """From an image to `pixels`, which is 1×3×H×W with white at 255."""
    side, is_deep = steps.decoded_size, isinstance(steps.pixel_range, tuple)
    mode, colour = ('"I;16"', 1000) if is_deep else ('"RGB"', '"teal"')
    lines = [
        f"image = Image.new({mode}, (64, 48), {colour})  # or Image.open(path)",
        "image = ImageOps.exif_transpose(image)",
    ]
    if isinstance(steps.pixel_range, tuple):
        black, white = steps.pixel_range
        lines += [
            "values = np.atleast_3d(np.asarray(image, np.float32))  # Pillow keeps 16 bits only of grey images",
            f"image = torch.from_numpy((values - {black}) / {white - black}).clamp(0, 1)",
            "image = image.permute(2, 0, 1).expand(3, -1, -1)",
        ]
    else:
        lines.append('image = Image.fromarray(np.uint8(np.asarray(image) >> 8)) if image.mode[:4] == "I;16" else image')
        if steps.background:
            ground = f'Image.new("RGBA", image.size, {steps.background!r})'
            lines.append(f'image = Image.alpha_composite({ground}, image.convert("RGBA"))')
        lines.append('image = image.convert("RGB")')
    for step in steps.steps:
        values = {key: repr(value) for key, value in step.items() if key != "name"}
        if "interpolation" in values:
            values["interpolation"] = f"transforms.InterpolationMode({values['interpolation']})"
        if not (is_deep and step == TO_FLOATS):
            lines.append(f"image = transforms.{step['name']}({', '.join(map('='.join, values.items()))})(image)")
    if is_deep or TO_FLOATS in steps.steps:
        return [
            *lines,
            "short = min(image.shape[1:])",
            "top, left = ((length - short) // 2 for length in image.shape[1:])",
            "pixels = 255 * image[None, :, top : top + short, left : left + short]  # the central square",
            _resize("pixels", side, ", antialias=True"),
        ]
    return [
        *lines,
        f"square = ImageOps.fit(image, ({side}, {side}), Image.Resampling.BICUBIC)  # the central square",
        "pixels = torch.from_numpy(np.array(square)).permute(2, 0, 1).unsqueeze(0).contiguous()",
    ]


def _resize(variable: str, side: int, options: str = "") -> str:
    return f'{variable} = torch.nn.functional.interpolate({variable}, {side}, mode="bilinear"{options})'


def _how_to_build(run: TrainedRun, full: nn.Module, output: Path) -> str:
    name, classes, notes = run.model_name, len(run.classes), []
    arguments = ', **info["arguments"]' if run.arguments else ""
    if is_own(name):
        notes.append(f"The network is `{name}`, whose code is not in this folder. Pass it on with these files.")
        imports = _how_to_import(name.rpartition(":")[0], output.resolve())
        lines = [
            f"model = code.{name.rpartition(':')[2]}(num_classes={classes}{arguments})",
            "model.eval()(images)  # gives any lazy layers their shapes",
        ]
    elif blocks := cifar_resnet.BLOCKS_PER_STAGE.get(name):
        stem = ", imagenet_stem=True" if run.stem == "imagenet" else ""
        imports = "from cifar_resnet import CifarResNet"
        lines = [f"model = CifarResNet(blocks={blocks}, classes={classes}{stem}{arguments})"]
    elif not has_stems(name):
        imports = "import timm"
        lines = [f'model = timm.create_model("{name.removeprefix("timm/")}", num_classes={classes}{arguments})']
    else:
        unset = [key for key in ("aux_logits", "init_weights") if key not in run.arguments]
        options = "".join(f", {key}=False" for key in unset) if hasattr(full, "aux_logits") else ""
        imports = "import torchvision\nfrom torch import nn"
        lines = [f"model = torchvision.models.{name}(num_classes={classes}{options}{arguments})"]
        lines += _cifar_stem(full) if run.stem == "cifar" else []
    if run.conv:
        notes.append(f"It was trained through `{run.conv}`. Stock layers give the same logits, so that is not needed.")
    return _BUILD.format(notes="".join(f"\n{note}\n" for note in notes), imports=imports, body="\n    ".join(lines))


def _how_to_import(source: str, output: Path) -> str:
    """Lines that make `code` the user's module. A file is loaded by its path, as `import` cannot spell every name."""

    def place(path: Path) -> str:
        return Path(os.path.relpath(path, output)).as_posix()

    if not (path := Path(source).expanduser().resolve()).is_file():
        search = f"sys.path.insert(0, {place(Path.cwd())!r})  # where its code was at the export"
        return f"import importlib\nimport sys\n\n{search}\ncode = importlib.import_module({source!r})"
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    module = ".".join((*path.parent.relative_to(root).parts, "exported_network"))  # its packages serve relative imports
    places = list(dict.fromkeys(map(place, (root, path.parent, Path.cwd()))))
    return _LOAD_FILE.format(places=places, module=module, file=place(path))


def _cifar_stem(full: nn.Module) -> list[str]:
    modules = dict(full.named_modules())
    name, first = next((name, layer) for name, layer in modules.items() if isinstance(layer, nn.Conv2d))
    stem = f"nn.Conv2d(3, {first.out_channels}, 3, padding=1, bias={first.bias is not None})"
    pools = [name for name, layer in modules.items() if isinstance(layer, nn.Identity)]
    return [
        f'model.set_submodule("{name}", {stem})  # the CIFAR stem',
        *(f'model.set_submodule("{name}", nn.Identity())' for name in pools),
    ]

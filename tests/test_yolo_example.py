"""The Ultralytics example, with random weights on generated images. That package is never imported in this process."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="Ultralytics is not installed")

RUN_AND_CHECK = """
import os, runpy, sys

def stay_offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("Reached for the network:", arguments, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(stay_offline)
import onnxruntime, torch, ultralytics, maskconv
assert not ultralytics.settings["sync"]

# As a trained model comes: in a file, and with statistics under which a signal reaches the outputs.
torch.manual_seed(0)
yolo, images = ultralytics.YOLO(sys.argv[2]), torch.rand(8, 3, 64, 64)
maskconv.recalibrate(yolo.model, [images])
yolo.save("full.pt")
sys.argv = [sys.argv[1], "full.pt", "data.yaml", "--size=64", "--epochs=1"]
example = runpy.run_path(sys.argv[0], run_name="__main__")

best = example["trainer"].best
trained = ultralytics.YOLO(best).model.eval()
before, after = (maskconv.summary(model, images).macs for model in (yolo.model, trained))
assert 0.7 < after / before <= 0.755, after / before
assert trained.model[-1].dfl.conv.weight.flatten().tolist() == list(range(16))
session = onnxruntime.InferenceSession(best.with_suffix(".onnx"))
(found,) = session.run(None, {"images": images[:1].numpy()})
torch.testing.assert_close(torch.from_numpy(found), trained(images[:1])[0], rtol=1e-2, atol=1e-2)
"""


@pytest.mark.parametrize("model", ["yolov8n.yaml", "yolo11n.yaml"])
def test_a_yolo_is_shrunk_trained_and_exported(model, tmp_path):
    for folder in ("images", "labels", "Ultralytics"):
        (tmp_path / folder).mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(16, 64, 64, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5")
    data = {"path": str(tmp_path), "train": "images", "val": "images", "nc": 80}
    (tmp_path / "data.yaml").write_text(json.dumps(data))
    (tmp_path / "Ultralytics/settings.json").write_text(json.dumps({"sync": False, "runs_dir": str(tmp_path / "runs")}))
    (tmp_path / "Ultralytics/Arial.ttf").touch()  # or it is downloaded, even offline
    offline = {"YOLO_CONFIG_DIR": str(tmp_path), "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    command = [sys.executable, "-c", RUN_AND_CHECK, Path(__file__).parents[1] / "examples/yolo.py", model]
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline | {"ORT_DISABLE_TELEMETRY": "1"}, check=True)

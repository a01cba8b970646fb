"""TensorBoard. All arms use the same tags and count in optimizer steps, so their curves overlay."""

import html
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

_PICTURE_SIDE = 256


class Board:
    """It writes in the caller's thread, so a full disk is a plain `OSError`. `SummaryWriter` prints a traceback."""

    def __init__(self, folder: Path, finished_steps: int) -> None:
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("xb"))
        self._write(0, file_version="brain.Event:2")
        # Hides whatever a killed run logged after its last checkpoint.
        self._write(finished_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, group: str, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._write(step, summary=summary.scalar(f"{group}/{name}", value))

    def warning(self, text: str, step: int) -> None:
        self._write(step, summary=summary.text("warnings", html.escape(text, quote=False)))

    def masks(self, live: Mapping[str, Tensor], step: int) -> None:
        """A picture of each layer: a row for each filter, white where it is live. Large layers show densities."""
        for name, mask in live.items():
            picture = mask.flatten(1).cpu().float()[None]
            size = min(picture.shape[1], _PICTURE_SIDE), min(picture.shape[2], _PICTURE_SIDE)
            picture = F.adaptive_avg_pool2d(picture, size)
            self._write(step, summary=summary.image(f"mask/{name}", picture, dataformats="CHW"))

    def hyperparameters(self, values: Mapping[str, Any], final: Mapping[str, float], step: int) -> None:
        """Unlike `add_hparams`, which starts a run of its own, this keeps them beside the curves."""
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in values.items()}
        for part in summary.hparams(plain, {f"final/{name}": value for name, value in final.items()}):
            self._write(step, summary=part)
        self.scalars("final", final, step)

    def close(self) -> None:
        self._records.close()

    def _write(self, step: int, **contents: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **contents).SerializeToString())
        self._records.flush()

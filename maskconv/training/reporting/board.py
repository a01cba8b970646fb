"""TensorBoard. All arms use the same tags and count in optimizer steps, so their curves overlay."""

import html
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

_PICTURE_SIDE = 256


class Board:
    def __init__(self, folder: Path, finished_steps: int) -> None:
        self._excepthook, threading.excepthook = threading.excepthook, self._report_thread_error
        # Hides whatever a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(folder, purge_step=finished_steps + 1, flush_secs=20)

    def scalars(self, group: str, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)

    def warning(self, text: str, step: int) -> None:
        self._writer.add_text("warnings", html.escape(text, quote=False), step)

    def masks(self, live: Mapping[str, Tensor], step: int) -> None:
        """A picture of each layer: a row for each filter, white where it is live. Large layers show densities."""
        for name, mask in live.items():
            picture = mask.flatten(1).cpu().float()[None]
            size = min(picture.shape[1], _PICTURE_SIDE), min(picture.shape[2], _PICTURE_SIDE)
            self._writer.add_image(f"mask/{name}", F.adaptive_avg_pool2d(picture, size), step)

    def hyperparameters(self, values: Mapping[str, Any], final: Mapping[str, float], step: int) -> None:
        """Unlike `add_hparams`, which starts a run of its own, this keeps them beside the curves."""
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in values.items()}
        for summary in hparams(plain, {f"final/{name}": value for name, value in final.items()}):
            self._writer._get_file_writer().add_summary(summary, step)
        self.scalars("final", final, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        try:
            self._writer.close()
        except OSError as error:
            for thread in threading.enumerate():
                if getattr(thread, "exception", None) is error:
                    thread.join()  # it is about to report the same error
            raise
        finally:
            threading.excepthook = self._excepthook

    def _report_thread_error(self, failure: threading.ExceptHookArgs) -> None:
        """The writer's thread prints a traceback for a full disk, which the next write raises here anyway."""
        in_writer = type(failure.thread).__module__.startswith("tensorboard.")
        if not (in_writer and isinstance(failure.exc_value, OSError)):
            self._excepthook(failure)

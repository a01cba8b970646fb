"""Keeping freed memory in the process, so that a training step does not fault its activations in again."""

import ctypes
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def tune_allocator() -> bool:
    """Tell glibc to keep large blocks instead of returning them to the system. False, and no change, off glibc.

    It holds for the rest of the process, whose resident memory then stays at its peak.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    # -1 turns trimming off; a step can free more at once than the largest threshold that fits an int.
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))

"""The peak memory of `compress` on ResNet50 at 224 pixels, with random weights and generated images."""

import resource
import sys
import time

import torch
import torchvision

import maskconv

LIMIT_GB = 8

if __name__ == "__main__":
    torch.manual_seed(0)
    batches = (torch.randn(64, 3, 224, 224) for _ in range(32))
    maskconv.compress(torchvision.models.resnet50().to(memory_format=torch.channels_last), batches, 0.8)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"Peak resident memory: {peak:.1f} GB (limit: {LIMIT_GB}). CPU time: {time.process_time() / 60:.1f} min.")
    sys.exit(peak > LIMIT_GB)

"""Accuracy beside speed: pruned CIFAR-100 ResNet50s under `maskconv.fuse`, against the dense one in ONNX Runtime.

The files are the WEIGHTS of scripts.studies.compression, and the compressed-*.pt or checkpoint.pt files that it writes.
"""

import argparse

import torch

import maskconv
from maskconv.data import load_dataset
from maskconv.machine.allocator import tune_allocator
from maskconv.models import build_model
from scripts.speed.bench import Bench
from scripts.speed.cases.fused import in_onnx_runtime, inferring
from scripts.studies.compression import prepared, top1

BATCHES = 1, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dense")
    parser.add_argument("pruned", nargs="+")
    parser.add_argument("--root", help="as data.root")
    options = parser.parse_args()
    tune_allocator()
    dataset, bench = load_dataset("cifar100", options.root), Bench("cpu", torch.get_num_threads(), 15, False, rest=0.03)
    test = prepared(dataset, dataset.test.images)
    dense, *pruned = (
        build_model("resnet50", 100, "imagenet", file).eval() for file in (options.dense, *options.pruned)
    )
    fused = {file: maskconv.fuse(model, test[0]) for file, model in zip(options.pruned, pruned, strict=True)}
    times = []
    for batch in BATCHES:
        images = test[0][:batch].contiguous()
        arms = {file: inferring(model, images) for file, model in fused.items()}
        times.append(bench.medians({options.dense: in_onnx_runtime(dense, images, bench.threads), **arms}))
    print("| File | Top-1 |", *(f"Batch {batch}, ms | Speed |" for batch in BATCHES))
    for file, model in {options.dense: dense, **fused}.items():
        speeds = (f"{1000 * each[file]:.1f} | {each[options.dense] / each[file]:.2f} |" for each in times)
        print(f"| {file} | {top1(model, test, dataset.test.labels):.2f} |", *speeds, flush=True)


if __name__ == "__main__":
    main()

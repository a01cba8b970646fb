"""Pruned CIFAR-100 ResNet50s under a frozen `maskconv.fuse`, against the dense one in ONNX Runtime.

The files are the WEIGHTS of scripts.studies.compression, and the compressed-*.pt or checkpoint.pt files that it writes.
"""

import argparse

import torch

import maskconv
from maskconv.data import load_dataset
from maskconv.machine.allocator import tune_allocator
from maskconv.models import build_model
from scripts.speed.bench import Bench
from scripts.speed.cases.fused import in_int8, in_onnx_runtime, serving
from scripts.studies.compression import prepared, top1

BATCHES = 1, 64
INT8 = "dense int8"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dense")
    parser.add_argument("pruned", nargs="+")
    parser.add_argument("--root", help="as data.root")
    parser.add_argument("--accuracy", action="store_true", help="also run each fused model on the test set")
    options = parser.parse_args()
    tune_allocator()
    dataset, bench = load_dataset("cifar100", options.root), Bench("cpu", torch.get_num_threads(), 15, False, rest=0.03)
    test = prepared(dataset, dataset.test.images)
    dense, *pruned = (
        build_model("resnet50", 100, "imagenet", file).eval() for file in (options.dense, *options.pruned)
    )
    models, times = dict(zip(options.pruned, pruned, strict=True)), []
    for batch in BATCHES:
        images = test[0][:batch].contiguous()
        arms = {options.dense: in_onnx_runtime(dense, images), INT8: in_int8(dense, images)}
        times.append(bench.medians(arms | {file: serving(model, images) for file, model in models.items()}))
    print("| File |", *(f"Batch {batch}, ms | Speed |" for batch in BATCHES))
    for file in times[0]:
        speeds = (f"{1000 * each[file]:.1f} | {each[options.dense] / each[file]:.2f} |" for each in times)
        print(f"| {file} |", *speeds, flush=True)
    for file, model in models.items() if options.accuracy else ():
        print(f"{file} has a top-1 of {top1(maskconv.Fused(model), test, dataset.test.labels):.2f}.", flush=True)


if __name__ == "__main__":
    main()

"""The default `train` on a photo folder, beside the backbone's bare forward pass and `audit`.

The bare pass is timed on 16 images, and scaled to the folder.
"""

import argparse
import tempfile
from pathlib import Path

import timm
import torch
from common import describe_machine, print_table, run_demur, side_by_side

import demur
from demur.base.allocator import keep_freed_memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--output", type=Path, default=Path("photos.demur"))
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as empty_cache:
        train = run_demur("train", arguments.data, "-o", arguments.output, cache=empty_cache)
        again = run_demur("train", arguments.data, "-o", arguments.output, cache=empty_cache)
    model = demur.load(arguments.output, device="cpu")
    spec, count = model.state.networks[0].spec, model.info()["images"]["fit"]
    backbone = timm.create_model(spec.backbone, num_classes=0, **spec.arguments).eval()
    with torch.inference_mode():
        images = torch.randn(16, 3, *spec.size)
        sizes = {size: lambda s=size: [backbone(b) for b in images.split(s)] for size in (4, 8, 16)}
        seconds = side_by_side(sizes, rounds=1)
    fastest = min(seconds, key=seconds.get)
    bare = seconds[fastest] * count / len(images)
    report = arguments.output.with_suffix(".audit.html")
    figures = arguments.output.with_suffix(".audit.json")
    with tempfile.TemporaryDirectory() as empty_cache:
        options = "--report", report, "--json", figures
        audit = run_demur("audit", arguments.data, *options, cache=empty_cache)
    runs = {"`train`": train, "`train` again, cached": again, "`audit --report`": audit}
    print_table(
        [f"{count} images", "Seconds", "Times the bare pass", "Peak memory, GB"],
        [
            [f"timm's float32 pass, batches of {fastest}", f"{bare:.0f}", "1", ""],
            *([name, f"{s:.0f}", f"{s / bare:.2f}", f"{gb:.2f}"] for name, (s, gb) in runs.items()),
        ],
    )


if __name__ == "__main__":
    main()

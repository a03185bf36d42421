"""demur's 8-bit backbone beside OpenVINO's dynamic 8 bits on the same network, and beside the
rate at which this processor multiplies large 8-bit matrices. It needs `pip install nncf`."""

import argparse
import os
from functools import partial

import torch
from common import describe_machine, print_table, side_by_side

from demur.base.allocator import keep_freed_memory
from demur.networks.backbones import pretrained
from demur.networks.network import Network, NetworkSpec

IMAGES, MATRIX, ROUNDS = 16, 2048, 31


def with_openvino(model, images):
    """For each of its modes, a call that passes all the images."""
    os.environ["CI"] = "true"  # which turns its telemetry off
    import nncf
    import openvino

    def passing(queue):
        for image in images.split(1):
            queue.start_async(image.numpy())
        queue.wait_all()

    converted = openvino.convert_model(model, example_input=images[:1], input=images[:1].shape)
    compressed, works = nncf.compress_weights(converted), {}
    for mode in ("LATENCY", "THROUGHPUT"):
        for group in (32, 128):
            settings = {"PERFORMANCE_HINT": mode, "INFERENCE_PRECISION_HINT": "f32"}
            settings |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": group, "ENABLE_HYPER_THREADING": True}
            queue = openvino.AsyncInferQueue(openvino.compile_model(compressed, "CPU", settings))
            works[f"OpenVINO, {mode.lower()}, groups of {group}"] = partial(passing, queue)
    return works


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default=pretrained.DEFAULT)
    parser.add_argument("--size", type=int, default=224)
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    source, size = pretrained.find(arguments.backbone, True, ()), (arguments.size,) * 2
    network = Network.from_timm(source, NetworkSpec("", 2, size, frozen=True))
    network, images = network.variant(("patches:-1",), 2), torch.rand(IMAGES, 3, *size)
    model = network.backbone.model
    works = with_openvino(model, images)
    network.round_to_eight_bits()
    network.set_precision("int8")
    works["demur"] = partial(network.backbone, images)
    matrix = torch.randint(-127, 128, (MATRIX, MATRIX), dtype=torch.int8)
    seconds = side_by_side(works | {"": partial(torch._int_mm, matrix, matrix)}, ROUNDS)
    rate = MATRIX**3 / seconds.pop("")
    tokens = model.patch_embed.num_patches + model.num_prefix_tokens
    products = tokens * sum(one.numel() for one in model.blocks.parameters() if one.ndim == 2)
    seconds["Its 8-bit products alone, at the matrix rate"] = IMAGES * products / rate
    print_table(["", "Images a second"], [[k, f"{IMAGES / s:.1f}"] for k, s in seconds.items()])


if __name__ == "__main__":
    main()

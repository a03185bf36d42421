"""A training step beside the usual torchvision and DataLoader loop, and beside the bare network
on a fixed batch. All three run the same network on the same number of views."""

import argparse
import itertools
import os
from dataclasses import replace

import numpy as np
import torch
from common import describe_machine, print_table, side_by_side
from PIL import Image
from torch.nn.functional import cross_entropy, kl_div
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from demur.augment import crop_flip
from demur.augment.batching import to_float
from demur.augment.randaugment import randaugment
from demur.base.allocator import keep_freed_memory
from demur.base.devices import choose_device, has_native_bf16
from demur.datasets.dataset import Dataset
from demur.datasets.store import decode_all
from demur.fitting.trained.stages import plan_specs
from demur.images.decode import Preprocess
from demur.networks.network import Network, NetworkSpec
from demur.training.batches import BatchSource
from demur.training.capture import fastest_form
from demur.training.recipes import RECIPES
from demur.training.step import Step

H100_TFLOPS = 798
CROP = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
WEAK = transforms.Compose([*CROP, transforms.ToTensor()])
CUTOUT = transforms.RandomErasing(1, (0.25, 0.25), (1, 1), 0.5)
STRONG = transforms.Compose([*CROP, transforms.RandAugment(), transforms.ToTensor(), CUTOUT])


class UsualViews(torch.utils.data.Dataset):
    def __init__(self, pixels, strong):
        self.pixels, self.views = pixels, (WEAK, STRONG) if strong else (WEAK,)

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        image = Image.fromarray(self.pixels[index % len(self.pixels)])
        return [view(image) for view in self.views], index % 10


def usual_loop(spec, stage, pixels, device, bf16):
    layout = torch.channels_last if bf16 else torch.contiguous_format
    network = Network(spec).to(device, memory_format=layout)
    optimiser = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    strong, turns = "consistency" in stage.losses, 4 if "rotation" in stage.losses else 1
    workers = min(14 if bf16 else 4, os.cpu_count())
    pinned = device.type == "cuda"
    data = UsualViews(pixels, strong)
    batches = iter(DataLoader(data, stage.batch_size, num_workers=workers, pin_memory=pinned))

    def step():
        views, labels = next(batches)
        views, labels = [v.to(device, non_blocking=True) for v in views], labels.to(device)
        images = torch.cat([view.rot90(k, (2, 3)) for view in views for k in range(turns)])
        with torch.autocast(device.type, torch.bfloat16, bf16):
            heads = network(images.contiguous(memory_format=layout))
        loss = cross_entropy(heads.logits[: len(labels)], labels)
        if strong:
            weak, other = heads.logits.log_softmax(1).chunk(2)
            loss = loss + kl_div(other, weak.detach(), reduction="batchmean", log_target=True)
        if turns > 1:
            which = torch.arange(turns, device=device).repeat_interleave(len(labels))
            loss = loss + cross_entropy(heads.extra["rotation"][: len(which)], which)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


def bare_network(spec, count, device, bf16):
    """Forward and backward alone, captured on a GPU as our step is. Also returns its FLOPs."""
    network = Network(spec).to(device, memory_format=torch.channels_last)
    images = torch.rand(count, 32, 32, 3, device=device).permute(0, 3, 1, 2)

    def step():
        network.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, bf16, cache_enabled=False):
            network(images).logits.square().mean().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    if device.type != "cuda":
        return step, counter.get_total_flops()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda keep_alive=step: graph.replay(), counter.get_total_flops()


def time_recipe(name, arguments, store, device):
    recipe, on_gpu = RECIPES[name], device.type == "cuda"
    stage = replace(
        recipe.stages[0], batch_size=arguments.batch_size or recipe.stages[0].batch_size
    )
    spec = plan_specs([stage], NetworkSpec(recipe.backbone, 10, (32, 32), width=arguments.width))[0]
    bf16 = has_native_bf16(device)
    step = Step(Network(spec).to(device), stage, bf16, arguments.compile)
    step.optimisers.scale_rates(0.1)
    source, run = BatchSource(store, None, device, 0), fastest_form(step)
    batches = (b for epoch in itertools.count() for b in source.epoch(epoch, stage.batch_size))
    bare, flops = bare_network(spec, stage.batch_size * len(step.keys), device, bf16)
    works = {"ours": lambda: run(next(batches)), "bare": bare}
    for label, half in (("fp32", False), ("bf16", True))[: 1 + bf16]:
        works[label] = usual_loop(spec, stage, store.pixels, device, half)
    seconds = side_by_side(works, calls=100 if on_gpu else 3, warm_up=10 if on_gpu else 2)
    ours = seconds["ours"]
    cells = [
        f"{1000 * seconds[k]:.1f}" if k in seconds else "-"
        for k in ("ours", "bare", "fp32", "bf16")
    ]
    peak = f" ({flops / ours / 1e12 / H100_TFLOPS:.0%} of an H100)" if on_gpu else ""
    overhead = f"{1 - seconds['bare'] / ours:.0%}"
    return [
        name,
        *cells,
        f"{seconds['fp32'] / ours:.2f}",
        overhead,
        f"{flops / ours / 1e12:.3g}{peak}",
    ]


def time_augmentation(pixels):
    """The strong view on this machine's cores: batched, and per image in worker processes."""
    batch = torch.from_numpy(pixels[:512])

    class Strong(UsualViews):
        def __getitem__(self, index):
            return STRONG(Image.fromarray(self.pixels[index % len(self.pixels)]))

    loader = iter(DataLoader(Strong(pixels, True), 512, num_workers=torch.get_num_threads()))
    # One after the other, and long: the workers fill their queue whenever they are left alone.
    usual = side_by_side({"": loader.__next__}, calls=20, warm_up=8)[""]
    del loader

    def strong():
        return crop_flip.cutout(randaugment(crop_flip.padded_crop(to_float(batch), True, True)))

    ours = side_by_side({"": strong}, calls=20, warm_up=3)[""]
    print_table(
        ["Strong views a second", "Batched", "torchvision", "Ratio"],
        [["", f"{512 / ours:,.0f}", f"{512 / usual:,.0f}", f"{usual / ours:.1f}"]],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--compile", action="store_true")
    recipes = ["scratch", "plain", "consistency", "consistency-rotation"]
    parser.add_argument("--recipes", nargs="+", default=recipes, choices=recipes)
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    describe_machine(device)
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    pixels = np.random.default_rng(0).integers(0, 256, (20_000, 32, 32, 3), dtype=np.uint8)
    store = decode_all(Dataset.of("noise", pixels, np.arange(len(pixels)) % 10), Preprocess(32, 32))
    header = ["Recipe", "demur, ms", "Bare network", "Usual, fp32", "Usual, bf16", "Speed-up"]
    print_table(
        [*header, "Not the network", "TFLOP/s"],
        [time_recipe(name, arguments, store, device) for name in arguments.recipes],
    )
    time_augmentation(pixels)


if __name__ == "__main__":
    main()

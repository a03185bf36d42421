"""Benchmark sets by name, such as `cifar10:test`."""

import difflib
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from demur.base import environment
from demur.base.errors import DemurError, UnavailableError
from demur.datasets.dataset import Dataset
from demur.datasets.readers import benchmark_layouts
from demur.datasets.readers.npz import read_npz

_ODIN = "the ODIN authors' archives (github.com/facebookresearch/odin)"
_CSI = "the CSI authors' archives (github.com/alinlab/CSI)"
_OPENOOD = "OpenOOD v1.5's download script (github.com/Jingkang50/OpenOOD)"
OPENOOD_SETS = {
    "cifar10": ("cifar100", "tin", "mnist", "svhn", "texture", "places365"),
    "cifar100": ("cifar10", "tin", "mnist", "svhn", "texture", "places365"),
}


@dataclass(frozen=True)
class Benchmark:
    title: str
    place: str  # what must exist under the data root
    source: str
    read: Callable[[Path, str], Dataset]  # (place, split)
    download: Callable[[Path, str], object] | None = None  # (root, split)


def _from_torchvision(title: str, kind: str, place: str, source: str, small: bool) -> Benchmark:
    # The large sets are fetched only on purpose: a table should not start gigabytes of downloads.
    download = partial(benchmark_layouts.torchvision_set, kind, download=True) if small else None
    source = f"{source}, or torchvision.datasets.{kind}(root, download=True)"
    return Benchmark(
        title, place, source, partial(benchmark_layouts.read_torchvision, kind), download
    )


BENCHMARKS = {
    "cifar10": _from_torchvision(
        "CIFAR-10", "CIFAR10", "cifar-10-batches-py", "cs.toronto.edu/~kriz/cifar.html", True
    ),
    "cifar100": _from_torchvision(
        "CIFAR-100", "CIFAR100", "cifar-100-python", "cs.toronto.edu/~kriz/cifar.html", True
    ),
    "svhn": _from_torchvision(
        "SVHN", "SVHN", "{split}_32x32.mat", "ufldl.stanford.edu/housenumbers", True
    ),
    "mnist": _from_torchvision("MNIST", "MNIST", "MNIST", "the MNIST database", True),
    "textures": _from_torchvision(
        "Textures", "DTD", "dtd/dtd", "robots.ox.ac.uk/~vgg/data/dtd", False
    ),
    "food101": _from_torchvision("Food-101", "Food101", "food-101", "ETH Zurich", False),
    "caltech256": Benchmark(
        "Caltech-256",
        "caltech256/256_ObjectCategories",
        "data.caltech.edu, or torchvision.datasets.Caltech256(root, download=True)",
        benchmark_layouts.read_images,
    ),
    "places365": Benchmark(
        "Places-365",
        "val_256",
        "places2.csail.mit.edu, or torchvision.datasets.Places365(root, 'val', True, True)",
        benchmark_layouts.read_images,
    ),
    "mit67": Benchmark(
        "MIT-67",
        "mit67/Images",
        "web.mit.edu/torralba/www/indoor.html",
        benchmark_layouts.read_images,
    ),
    "dogs": Benchmark(
        "Dogs",
        "dogs/Images",
        "vision.stanford.edu/aditya86/ImageNetDogs",
        benchmark_layouts.read_images,
    ),
    "cub200": Benchmark(
        "CUB-200",
        "CUB_200_2011",
        "vision.caltech.edu/datasets/cub_200_2011",
        benchmark_layouts.read_cub,
    ),
    "domainnet": Benchmark(
        "DomainNet",
        "domainnet",
        "ai.bu.edu/M3SDA (a folder for each domain)",
        benchmark_layouts.read_images,
    ),
    "tin-crop": Benchmark("TINc", "Imagenet", _ODIN, benchmark_layouts.read_bordered),
    "tin-resize": Benchmark("TINr", "Imagenet_resize", _ODIN, benchmark_layouts.read_images),
    "lsun-crop": Benchmark("LSUNc", "LSUN", _ODIN, benchmark_layouts.read_bordered),
    "lsun-resize": Benchmark("LSUNr", "LSUN_resize", _ODIN, benchmark_layouts.read_images),
    "isun": Benchmark("iSUN", "iSUN", _ODIN, benchmark_layouts.read_images),
    "lsun-fix": Benchmark("LSUN*", "LSUN_fix", _CSI, benchmark_layouts.read_images),
    "imagenet-fix": Benchmark("ImageNet*", "Imagenet_fix", _CSI, benchmark_layouts.read_images),
    "uniform-noise": Benchmark("Uniform", "", "", partial(benchmark_layouts.noise, "uniform")),
    "gaussian-noise": Benchmark("Gaussian", "", "", partial(benchmark_layouts.noise, "gaussian")),
    **{
        f"openood-{known}": Benchmark(
            f"OpenOOD {known}",
            f"benchmark_imglist/{known}/{{split}}_{known}.txt",
            _OPENOOD,
            benchmark_layouts.read_image_list,
        )
        for known in OPENOOD_SETS
    },
    **{
        f"openood-{known}-{name}": Benchmark(
            f"OpenOOD {name}",
            f"benchmark_imglist/{known}/test_{name}.txt",
            _OPENOOD,
            benchmark_layouts.read_image_list,
        )
        for known, names in OPENOOD_SETS.items()
        for name in names
    },
}


def is_name(text: str) -> bool:
    return text.partition(":")[0] in BENCHMARKS


def suggestion(text: str) -> str:
    nearest = difflib.get_close_matches(text.partition(":")[0].lower(), BENCHMARKS, 1, 0.8)
    return f" Did you mean the benchmark '{nearest[0]}'?" if nearest else ""


def root_folder(data_root: str | None) -> Path:
    if chosen := data_root or environment.path("DEMUR_DATA"):
        return Path(chosen)
    # Users put sets here by hand, so on every system it is the same place.
    usual = (environment.path("XDG_CACHE_HOME") or Path.home() / ".cache") / "demur"
    return (environment.path("DEMUR_CACHE") or usual) / "data"


def locate(name: str, split: str, data_root: str | None) -> Path:
    """The set's place under the data root, fetched if it is small and absent."""
    benchmark, root = BENCHMARKS[name], root_folder(data_root)
    place = root / benchmark.place.format(split=split)
    if not benchmark.place or place.exists():
        return place
    advice = f"Get it from {benchmark.source}, and put it at {place}"
    if benchmark.download is None or environment.is_on("DEMUR_OFFLINE"):
        raise UnavailableError(f"{benchmark.title} is missing. {advice}")
    try:
        with redirect_stdout(sys.stderr):
            benchmark.download(root, split)
    except (OSError, RuntimeError) as error:
        raise UnavailableError(f"{benchmark.title} could not be downloaded. {advice}") from error
    return place


def open_benchmark(text: str, default_split: str, data_root: str | None) -> Dataset:
    name, _, split = text.partition(":")
    split = split or default_split
    if split not in ("train", "test"):
        raise DemurError(f"A benchmark's splits are {name}:train and {name}:test, not '{split}'.")
    packed = root_folder(data_root) / f"{name}-{split}.npz"
    if packed.is_file():
        dataset = read_npz(packed, labelled=True)
    else:
        place = locate(name, split, data_root)
        try:
            dataset = BENCHMARKS[name].read(place, split)
        except (OSError, RuntimeError) as error:
            raise UnavailableError(f"{place} is incomplete or damaged: {error}") from error
    return replace(dataset, name=text, origin=f"{name}:{split}")

import json
import os
import shutil
import sys
import tempfile

# Before any import reads them: tests use no network and none of the user's caches.
_CACHE = tempfile.TemporaryDirectory(prefix="demur-tests-")
os.environ.update(
    DEMUR_CACHE=_CACHE.name,
    DEMUR_OFFLINE="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_CACHE=f"{_CACHE.name}/hub",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", ""),
)
os.environ.pop("DEMUR_DATA", None)

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from support import TINY, chequered, overlapping, write_classes, write_images, write_parts  # noqa: E402

import demur  # noqa: E402
from demur.base.allocator import collect_cycles_rarely  # noqa: E402
from demur.cli import main  # noqa: E402
from demur.features.cache import FeatureCache  # noqa: E402
from demur.fitting.planning import backbones  # noqa: E402
from demur.networks.backbones import pretrained  # noqa: E402

collect_cycles_rarely()
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "photos"
    write_classes(folder / "train", 60)
    write_classes(folder / "test", 20, seed=5)
    return folder


@pytest.fixture(scope="session")
def others(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data") / "others", chequered(30))


@pytest.fixture(scope="session")
def model_file(photos, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "scratch.demur"
    demur.train(photos, path, **{**TINY, "epochs": 8})
    return path


@pytest.fixture
def model(model_file):
    return demur.load(model_file)


def _write_weights(folder, seed, mean, std, **arguments):
    """As timm publishes them: a small vision transformer, never trained."""
    import timm

    arguments |= {"depth": 5, "num_heads": 2}
    torch.manual_seed(seed)
    network = timm.create_model("vit_tiny_patch16_224", **arguments)
    save_file(network.state_dict(), folder / "model.safetensors")
    side = arguments["img_size"]
    published = {"input_size": [3, side, side], "mean": [mean] * 3, "std": [std] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments}
    (folder / "config.json").write_text(json.dumps({**config, "pretrained_cfg": published}))
    return folder


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    return _write_weights(folder, 0, 0.5, 0.25, img_size=32, patch_size=8, embed_dim=24)


@pytest.fixture(scope="session")
def wide_weights(tmp_path_factory):
    """As in a real backbone, its tokens outweigh the image, and are mixed in several runs."""
    folder = tmp_path_factory.mktemp("wide")
    return _write_weights(folder, 0, 0.5, 0.25, img_size=32, patch_size=8, embed_dim=256)


@pytest.fixture(scope="session")
def other_weights(tmp_path_factory):
    """With its own size and normalisation, and SigLIP's kind of pooling."""
    folder, sizes = tmp_path_factory.mktemp("other"), {"img_size": 48, "patch_size": 16}
    return _write_weights(folder, 1, 0.3, 0.5, **sizes, embed_dim=32, global_pool="map")


@pytest.fixture
def hub(monkeypatch, weights, other_weights):
    """The default photo path as users get it, with tiny weights under the published names."""
    folders = {
        pretrained.DEFAULT: weights,
        backbones.STRONGEST: weights,
        backbones.FOR_PATCHES: weights,
        backbones.SECOND: other_weights,
    }
    find = pretrained.find
    monkeypatch.setattr(
        pretrained, "find", lambda name, *rest: find(str(folders.get(name, name)), *rest)
    )
    return folders


@pytest.fixture(scope="session")
def frozen_file(photos, weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "frozen.demur"
    demur.train(photos, path, backbone=weights, quiet=True)
    return path


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("data") / "parts")


@pytest.fixture(scope="session")
def one_class_file(parts, weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "one-class.demur"
    demur.train(parts, path, backbone=weights, one_class=True, quiet=True)
    return path


@pytest.fixture(scope="session")
def careful_file(weights, tmp_path_factory):
    """With `unsure`, label sets and heat maps, on classes of which two overlap."""
    path = tmp_path_factory.mktemp("models") / "careful.demur"
    options = {"max_error": 0.05, "coverage": 0.95, "heat_maps": True, "near_copies": False}
    demur.train(overlapping(80), path, backbone=weights, quiet=True, **options)
    return path


@pytest.fixture
def extracted(monkeypatch):
    """How many images, corrupted views aside, pass through a frozen backbone in each batch."""
    counts, compute = [], FeatureCache.compute

    def counting(self, keys, pixels, view, is_corrupted):
        counts.extend([] if is_corrupted else [len(keys)])
        return compute(self, keys, pixels, view, is_corrupted)

    monkeypatch.setattr(FeatureCache, "compute", counting)
    return counts


@pytest.fixture
def run(capsys, monkeypatch):
    """Run the command in this process; returns its exit code, stdout and stderr."""
    monkeypatch.setattr(main, "keep_freed_memory", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["demur", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main.main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def page():
    """A page in Chromium, which fails the test on any script error."""
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert errors == []


@pytest.fixture
def own_registries():
    """What a plugin registers is forgotten afterwards, or when the test asks."""
    from demur.scores import registry

    before = [
        (table, dict(table))
        for table in (registry.SCORES, registry.DETECTORS, demur.TERMS, demur.RECIPES)
    ]

    def forget():
        for table, entries in before:
            table.clear()
            table.update(entries)

    yield forget
    forget()

"""Trained models and their scores, kept on disk so that tables resume and share them."""

import hashlib
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from demur.api.train import train
from demur.augment.transforms import TRANSFORMS
from demur.base.files import replacing
from demur.base.messages import say
from demur.base.options import TrainOptions
from demur.datasets.dataset import Dataset
from demur.datasets.store import DecodedImages, decode_all
from demur.datasets.survey import survey
from demur.features.outputs import Needs
from demur.fitting.features import Extractor
from demur.fitting.refit import fit_scores
from demur.images.decode import AS_BENCHMARKS, Preprocess
from demur.model.model import Model, load
from demur.networks.backbones.pretrained import CONFIG, names_in, weights_in
from demur.networks.network import BACKBONES
from demur.research.code_key import code_key, key_of
from demur.scores.detector import TestViews
from demur.scores.registry import DETECTORS, make_detector, preset
from demur.training.losses import BUILT_IN_TERMS, TERMS
from demur.training.recipes import RECIPES

# No table depends on the threshold; a high rate lets small substitutes hold out few images.
RATE = 0.25
_STORES_KEPT = 6
_CHANGE_NO_RUN = (
    "device",
    "quiet",
    "cache",
    "compile",
    "capture",
    "data_root",
    "log",
    "tensorboard",
)
Arrays = dict[str, np.ndarray]


class Identity(NamedTuple):
    fingerprint: str  # of the pixels, labels and groups, wherever the data now lies
    images: frozenset[bytes]


def _identity(dataset: Dataset) -> Identity:
    store = decode_all(dataset, Preprocess(32, 32))
    whole = key_of([store.fingerprint(), store.dataset.group_numbers().tolist()])
    return Identity(whole, frozenset(store.keys.tolist()))


def _weights_key(name: str) -> list[str]:
    """Of a backbone that is a folder, in which other weights may be saved."""
    if not (Path(name) / CONFIG).is_file():
        return []
    files = filter(Path.is_file, (Path(name) / CONFIG, weights_in(Path(name))))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


class Runs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stores: dict[tuple[Dataset, Preprocess], DecodedImages] = {}
        self.identity, self.survey = cache(_identity), cache(survey)
        # Taken once, since a plugin may change its own globals as it runs.
        self._training_key, self.score_key = cache(_training_key), cache(_score_key)
        self._weights_key = cache(_weights_key)

    def store(self, dataset: Dataset, preprocess: Preprocess) -> DecodedImages:
        key = dataset, preprocess
        store = self._stores.pop(key) if key in self._stores else decode_all(dataset, preprocess)
        self._stores[key] = store  # last, as the most recently used
        if len(self._stores) > _STORES_KEPT:
            del self._stores[next(iter(self._stores))]
        return self._stores[key]

    def run(self, known: Dataset, outliers: Dataset | None, options: dict[str, Any]) -> "Run":
        checked = TrainOptions.gather(options)
        given, usual = checked.as_dict(), TrainOptions().as_dict()
        settings = {k: v for k, v in given.items() if v != usual[k] and k not in _CHANGE_NO_RUN}
        data = [self.identity(one).fingerprint for one in (known, outliers) if one is not None]
        code = self._training_key(
            checked.recipe, checked.losses, checked.backbone, checked.transforms
        )
        named = filter(None, (checked.backbone, checked.similarity_backbone))
        weights = [self._weights_key(name) for several in named for name in names_in(several)]
        folder = self.folder / key_of([settings, known.classes, data, code, weights])
        return Run(self, folder, known, outliers, options)


def _training_key(
    name: str,
    losses: tuple[str, ...] | None,
    backbone: str | None,
    transforms: tuple[str, ...] | None,
) -> str:
    """Of all that a plugin can put into this run. An option may add a built-in term, and a name
    such as `auto` may stand for any recipe."""
    recipes = [RECIPES[name]] if name in RECIPES else list(RECIPES.values())
    stages = [stage for recipe in recipes for stage in recipe.stages]
    terms = [*BUILT_IN_TERMS, *(term for stage in stages for term in stage.losses)]
    terms += [term.partition(":")[0] for term in losses or ()]
    poses = transforms or [one for stage in stages for one in stage.augmentation.transforms]
    return code_key(
        recipes,
        [TERMS.get(term) for term in terms],
        [BACKBONES.get(backbone or recipe.backbone) for recipe in recipes],
        [TRANSFORMS.get(pose) for pose in poses],
    )


def _score_key(name: str) -> str:
    spec = preset(name)
    return code_key(spec, [DETECTORS[term.detector] for term in spec.terms])


class Run:
    def __init__(
        self,
        runs: Runs,
        folder: Path,
        known: Dataset,
        outliers: Dataset | None,
        options: dict[str, Any],
    ) -> None:
        self.runs, self.folder, self.known = runs, folder, known
        self.outliers, self.options = outliers, options

    @property
    def is_trained(self) -> bool:
        return (self.folder / "model.demur").exists()

    def trained_on(self, dataset: Dataset) -> int:
        """How many of these images are among its known ones or its outliers."""
        own = (self.runs.identity(one).images for one in (self.known, self.outliers) if one)
        return sum(len(images & self.runs.identity(dataset).images) for images in own)

    @cached_property
    def model(self) -> Model:
        path = self.folder / "model.demur"
        if self.is_trained:
            say(f"Reusing {path}.")
        else:
            resume = Path(f"{path}.checkpoint").exists()
            settings = {"score": "msp", **self.options, "false_alarm": RATE, "resume": resume}
            if (recipe := RECIPES.get(settings["recipe"])) and recipe.published:
                settings.setdefault("flips", True)  # whatever a substitute's classes are
            train(self.known, path, outliers=self.outliers, **settings)
        return load(path, device=self.options.get("device", "auto"))

    def store(self, dataset: Dataset) -> DecodedImages:
        return self.runs.store(dataset, self._preprocess)

    @cached_property
    def _preprocess(self) -> Preprocess:
        """The published benchmarks shrink other sets bilinearly, to meet CIFAR's size. If known
        images are resized too, another filter would give the others away."""
        preprocess, known = self.model.state.preprocess, self.runs.survey(self.known)
        is_ready = (known.height, known.width) == preprocess.shape[:2]
        return (
            replace(preprocess, resize=AS_BENCHMARKS)
            if is_ready and preprocess.resize == "crop"
            else preprocess
        )

    def scores(
        self, wanted: dict[Dataset, set[str]], views: int | None
    ) -> dict[tuple[Dataset, str], Arrays]:
        """Each score of each set, with the plain logits. All that is missing takes one pass."""
        paths = {
            (dataset, name): self._path(dataset, self.runs.score_key(name), views)
            for dataset, names in wanted.items()
            for name in names
        }
        missing = [key for key, path in paths.items() if not path.exists()]
        if missing:
            parts = replace(self.model.state, views=self._test_views(views))
            extractor = Extractor.of(self.model)
            names = sorted({name for _, name in missing})
            detectors = {name: make_detector(name, parts.views, parts.networks) for name in names}
            if learners := [name for name, detector in detectors.items() if detector.learns]:
                images = self.store(self.known).among(parts.classes)
                fitted = fit_scores(parts, extractor, learners, (images, None), RATE)
                detectors |= {name: rule.detector for name, rule in fitted.items()}
            for dataset in dict.fromkeys(dataset for dataset, _ in missing):
                own = {name: detectors[name] for one, name in missing if one is dataset}
                store = self.store(dataset)
                labels = np.full(len(store), -1)
                if dataset.labels is not None:
                    labels = store.dataset.labels_among(parts.classes)
                for name, scored in extractor.evidence(own, store).items():
                    found = {"score": scored.scores.cpu(), "logits": scored.logits.cpu()}
                    _save(paths[dataset, name], {"labels": labels, **found})
        return {key: dict(np.load(path)) for key, path in paths.items()}

    def layers(self, dataset: Dataset) -> list[np.ndarray]:
        """The stem's and each block's output, averaged over positions."""
        path = self._path(dataset, "(layers)", None)
        if not path.exists():
            outputs = Extractor.of(self.model).all(
                self.store(dataset), Needs(layers=True), "Layers"
            )
            _save(path, {str(index): layer.cpu() for index, layer in enumerate(outputs.layers)})
        with np.load(path) as stored:
            return [stored[str(index)] for index in range(len(stored))]

    def _test_views(self, views: int | None) -> TestViews:
        parts = self.model.state
        if views is None:
            return parts.views
        flips, reflect = any(v.mirror for v in parts.views.random), parts.views.random[0].reflect
        return TestViews.of(
            parts.networks[0].spec.size, flips, reflect, views, parts.views.transforms
        )

    def _path(self, dataset: Dataset, key: str, views: int | None) -> Path:
        pixels = self.runs.identity(dataset).fingerprint, self._preprocess.resize
        return self.folder / f"{key_of([pixels, key, views])}.npz"


def _save(path: Path, arrays: dict[str, np.ndarray | torch.Tensor]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **{name: np.asarray(values) for name, values in arrays.items()})  # type: ignore[arg-type]

"""A frozen backbone's features, remembered by each image's pixels, so no image passes twice."""

import hashlib
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from demur.augment.fixed_views import View
from demur.base.files import cache_folder
from demur.base.messages import say, warn
from demur.base.progress import progress
from demur.base.tensor_file import digest
from demur.data.store import DecodedImages
from demur.data.streaming import chunks
from demur.networks.network import Network
from demur.networks.timm_backbone import WITH_PATCHES
from demur.scores import runner
from demur.scores.outputs import Needs
from demur.training import distributed
from demur.training.loop import SHORTEN

_BATCHES_PER_COMMIT = 8


class FeatureCache:
    def __init__(self, network: Network, on_disk: bool, bf16: bool = False) -> None:
        # The longest readout costs no more to compute, and holds all the others.
        network = network.variant(WITH_PATCHES, 2) if network.has_tokens else network
        self.network, self.bf16 = network, bf16
        self.memory: dict[tuple[View, bytes], np.ndarray] = {}
        self.path: Path | None = None
        if on_disk:
            spec = network.spec
            identity = spec.backbone, spec.size, spec.mean, spec.std, spec.readout, bf16
            text = repr(identity) + digest(network.backbone.state_dict())
            name = hashlib.sha256(text.encode()).hexdigest()[:32]
            self.path = cache_folder("features") / f"{name}.sqlite"

    def features(self, images: DecodedImages, view: View) -> Tensor:
        rows = {key: row for row, key in enumerate(images.keys) if (view, key) not in self.memory}
        self._read(list(rows), view)
        missing = [row for key, row in rows.items() if (view, key) not in self.memory]
        if len(missing) < len(rows):
            say(f"{len(rows) - len(missing):,} features are cached; {len(missing):,} are new.")
        # Machines' caches differ, so each process computes its share of what any of them lacks.
        missing = sorted(set().union(*distributed.gathered(missing)))
        share = images.subset(
            np.array(missing[distributed.rank() :: distributed.world_size()], int)
        )
        for found in distributed.gathered(self._computed(share, view)):
            self.memory.update({(view, key): values for key, values in found.items()})
        stacked = np.stack([self.memory[view, key] for key in images.keys])
        return torch.from_numpy(stacked).to(self.network.mean.device)

    def _computed(self, images: DecodedImages, view: View) -> dict[bytes, np.ndarray]:
        found: dict[bytes, np.ndarray] = {}
        needs, keys = Needs(views=(view,)), iter(images.keys)
        batches = images.batches(runner.batch_size_for([self.network], needs))
        with progress("Extracting features", len(images), if_long=SHORTEN) as advance:
            for several in chunks(batches, _BATCHES_PER_COMMIT):
                new = {}
                for pixels in several:
                    outputs = runner.run([self.network], torch.from_numpy(pixels), needs, self.bf16)
                    new.update({next(keys): row for row in outputs.features.cpu().numpy()})
                    advance(len(pixels))
                self._write(new, view)
                found.update(new)
        return found

    def _read(self, keys: list[bytes], view: View) -> None:
        def read(database: sqlite3.Connection) -> None:
            query = "SELECT vector FROM features WHERE view = ? AND image = ?"
            for key in keys:
                if row := database.execute(query, (repr(view), bytes(key))).fetchone():
                    self.memory[view, key] = np.frombuffer(row[0], np.float32)

        self._on_disk(read)

    def _write(self, found: dict[bytes, np.ndarray], view: View) -> None:
        rows = [(repr(view), bytes(key), values.tobytes()) for key, values in found.items()]
        insert = "INSERT OR REPLACE INTO features VALUES (?, ?, ?)"
        self._on_disk(lambda database: database.executemany(insert, rows))

    def _on_disk(self, use: Callable[[sqlite3.Connection], object]) -> None:
        """A cache that cannot be used is given up with a warning; the work goes on."""
        if self.path is None:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS features "
                    "(view TEXT, image BLOB, vector BLOB, PRIMARY KEY (view, image))"
                )
                use(database)
        except (sqlite3.Error, OSError) as error:
            warn(f"Going on without the feature cache {self.path}: {error}.")
            self.path = None

"""A frozen backbone's features on disk, by each image's pixels, so that no image passes twice."""

import hashlib
import sqlite3
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from demur.augment.fixed_views import PLAIN, View
from demur.base import environment
from demur.base.file_cache import cache_folder
from demur.base.messages import warn
from demur.base.tensor_file import digest
from demur.datasets.store import pixel_keys
from demur.features import runner
from demur.features.outputs import Needs, Outputs, Pass
from demur.images import corruptions
from demur.networks.network import FEATURES, Classifier, Network, NetworkOutput
from demur.networks.quantization import block_graph, eight_bit

USUAL_GIGABYTES = 2.0
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_TABLE = (
    "CREATE TABLE IF NOT EXISTS features "
    "(name BLOB PRIMARY KEY, used REAL, checksum INTEGER, vector BLOB)"
)


class FeatureCache:
    """All backbones share one file. Past its size cap, the longest unused features go.

    An image's entry is one NumPy record of `dtype`.
    """

    def __init__(self, network: Network, on_disk: bool, bf16: bool = False) -> None:
        self.network, self.bf16 = network, bf16
        self.path: Path | None = None
        if on_disk:
            self.path, self.most_bytes = (
                cache_folder("features") / "vectors.sqlite",
                environment.number("DEMUR_CACHE_GB", USUAL_GIGABYTES) * 1e9,
            )
            spec = network.spec
            arithmetic = bf16, network.runs_in_eight_bits and block_graph.REVISION
            how = spec.backbone, spec.arguments, spec.size, spec.mean, spec.std, spec.readout
            places = spec.patch_blocks, spec.patch_attention, spec.cell_side, self.dtype
            self.identity = repr((how, places, arithmetic)) + digest(network.backbone.state_dict())

    @cached_property
    def dtype(self) -> np.dtype:
        """Cells are many, so they are kept in half precision."""
        blank = np.zeros((1, *self.network.spec.size, 3), np.uint8)
        with eight_bit.suspended():  # so that no engine is built where every image is cached
            columns = self.columns(blank, PLAIN)
        return np.dtype([(name, one.dtype, one.shape[1:]) for name, one in columns.items()])

    def read(
        self, keys: Sequence[bytes], view: View, is_corrupted: bool
    ) -> dict[bytes, np.ndarray]:
        found: dict[bytes, np.ndarray] = {}

        def read(database: sqlite3.Connection) -> None:
            query = "SELECT checksum, vector FROM features WHERE name = ?"
            for key in keys:
                name = self._name(key, view, is_corrupted)
                row = database.execute(query, (name,)).fetchone()
                if row and isinstance(row[1], bytes) and zlib.crc32(row[1]) == row[0]:
                    found[key] = np.frombuffer(row[1], self.dtype)
                    database.execute(
                        "UPDATE features SET used = ? WHERE name = ?", (time.time(), name)
                    )

        self._on_disk(read)
        return found

    def compute(
        self, keys: Sequence[bytes], pixels: np.ndarray, view: View, is_corrupted: bool
    ) -> dict[bytes, np.ndarray]:
        """The features of one batch, which are also written."""
        pixels = np.stack(list(map(corruptions.corrupted, pixels))) if is_corrupted else pixels
        records = np.empty((len(pixels), 1), self.dtype)
        for name, column in self.columns(pixels, view).items():
            records[name][:, 0] = column
        found = dict(zip(keys, records, strict=True))

        def write(database: sqlite3.Connection) -> None:
            for key, values in found.items():
                row = (
                    self._name(key, view, is_corrupted),
                    time.time(),
                    zlib.crc32(values.tobytes()),
                    values.tobytes(),
                )
                database.execute("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", row)
            self._make_room(database)

        self._on_disk(write)
        return found

    def columns(self, pixels: np.ndarray, view: View) -> dict[str, np.ndarray]:
        outputs = runner.run([self.network], torch.from_numpy(pixels), Needs((view,)), self.bf16)
        _, features, extra = outputs.at(view)
        columns = {name: one.half() if one.ndim == 4 else one for name, one in extra.items()}
        return {name: one.cpu().numpy() for name, one in {FEATURES: features, **columns}.items()}

    def of_batch(self, pixels: np.ndarray, view: View) -> list[np.ndarray]:
        keys = [key.encode() for key in pixel_keys(pixels)]
        found = self.read(keys, view, False)
        if missing := [row for row, key in enumerate(keys) if key not in found]:
            found |= self.compute([keys[row] for row in missing], pixels[missing], view, False)
        return [found[key] for key in keys]

    def _name(self, key: bytes, view: View, is_corrupted: bool) -> bytes:
        corruption = is_corrupted and corruptions.REVISION
        return hashlib.sha256(f"{self.identity}{view}{corruption}".encode() + key).digest()[:16]

    def _make_room(self, database: sqlite3.Connection) -> None:
        pages, free, size = (
            database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        if (taken := (pages - free) * size) > self.most_bytes:
            (rows,) = database.execute("SELECT COUNT(*) FROM features").fetchone()
            kept = int(0.9 * rows * self.most_bytes / taken)
            oldest = "SELECT name FROM features ORDER BY used DESC LIMIT -1 OFFSET ?"
            database.execute(f"DELETE FROM features WHERE name IN ({oldest})", (kept,))

    def _on_disk(self, use: Callable[[sqlite3.Connection], None]) -> None:
        """A damaged cache is started again, and one that cannot be used is given up."""
        if self.path is None:
            return
        try:
            try:
                _use(self.path, use)
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode & 0xFF not in _DAMAGED:
                    raise
                self.path.unlink(missing_ok=True)
                _use(self.path, use)
        except (sqlite3.Error, OSError) as error:
            warn(f"Going on without the feature cache {self.path}: {error}.")
            self.path = None


def _use(path: Path, use: Callable[[sqlite3.Connection], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        database.execute("PRAGMA auto_vacuum = FULL")  # so that the file shrinks too
        database.execute("PRAGMA synchronous = OFF")  # the checksums catch what a crash leaves
        database.execute(_TABLE)
        use(database)


def caches_for(networks: Sequence[Classifier], bf16: bool) -> list[FeatureCache]:
    """One for each network if they are frozen, and else none."""
    frozen = [one for one in networks if isinstance(one, Network) and one.spec.frozen]
    return [FeatureCache(network, on_disk=True, bf16=bf16) for network in frozen]


def outputs_from(
    records: Callable[[int, View], Sequence[np.ndarray]],
    networks: Sequence[Classifier],
    needs: Needs,
) -> Outputs:
    """What the runner would give, from each image's record in `records(network, view)`."""
    heads = [network.linear_head() for network in networks]
    wants_cells = any(part.cells for part in needs.flat())
    passes: dict[Pass, NetworkOutput] = {}
    for index, view in runner.passes_for(needs):
        head = heads[index]
        assert isinstance(view, View) and head is not None
        found, device = records(index, view), networks[index].mean.device
        columns = {
            name: torch.from_numpy(np.concatenate([one[name] for one in found])).to(device)
            for name in (found[0].dtype.names or () if wants_cells else [FEATURES])
        }
        features = columns.pop(FEATURES)
        passes[index, view] = NetworkOutput(head(features), features, columns)
    return Outputs(passes, heads, needs)

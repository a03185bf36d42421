"""What a model remembers of known images, for `review` and the reports."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize, pad

from demur.features.neighbours import nearest

MOST_FEATURES = 1024


def sketch(features: Tensor) -> np.ndarray:
    """Unit vectors in half precision. Longer ones are folded with fixed random signs, which
    keeps distances to about 4% (Charikar et al. 2002)."""
    features = normalize(features.float().nan_to_num(0, 0, 0).cpu())
    if (count := features.shape[1]) > MOST_FEATURES:
        signs = [byte % 2 * 2 - 1 for byte in hashlib.shake_128(b"demur").digest(count)]
        signed = pad(features * features.new_tensor(signs), (0, -count % MOST_FEATURES))
        features = normalize(signed.unflatten(1, (-1, MOST_FEATURES)).sum(dim=1))
    return features.half().numpy()


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Calibration images. The model judged them as it judges new known ones."""

    features: np.ndarray  # (N, features), sketched
    scores: np.ndarray
    guesses: np.ndarray
    units: np.ndarray  # shared by near copies and by rows of one group

    def as_arrays(self) -> dict[str, np.ndarray]:
        return dict(vars(self))


@dataclass(frozen=True, eq=False)
class Examples:
    """Training images to show. Only a model that is not private holds their pictures."""

    features: np.ndarray  # (N, features), sketched
    labels: np.ndarray
    keys: np.ndarray  # short hashes of their pixels, if known
    paths: Sequence[str] = ()
    pictures: Sequence[bytes] = ()

    def as_arrays(self) -> dict[str, np.ndarray]:
        return {
            "features": self.features,
            "labels": self.labels,
            "keys": self.keys,
            "pictures": np.frombuffer(b"".join(self.pictures), np.uint8).copy(),
            "ends": np.cumsum([len(picture) for picture in self.pictures], dtype=np.int64),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], paths: Sequence[str]) -> "Examples":
        pictures = [one.tobytes() for one in np.split(arrays["pictures"], arrays["ends"])[:-1]]
        columns = arrays["features"], arrays["labels"], arrays["keys"]
        return cls(*columns, list(map(str, paths)), pictures)

    def nearest(self, features: np.ndarray, count: int, label: int | None = None) -> np.ndarray:
        """Rows, for one image's sketched features: of any class, or of one."""
        rows = np.arange(len(self.labels))
        rows = rows if label is None else rows[self.labels == label]
        return (
            rows[nearest(features[None], self.features[rows], count).rows[0]] if len(rows) else rows
        )

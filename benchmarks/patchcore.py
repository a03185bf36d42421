"""anomalib's PatchCore, for `one_class.py`.

It runs in an environment of its own: JSON with the paths and its options on stdin, JSON out.
"""

import json
import sys
import time

import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore
from anomalib.models.components import KCenterGreedy

BATCH = 8


def update_distances(sampler, cluster_center):
    """anomalib's step of the coreset search as one product. It picks the same patches, sooner."""
    if sampler.min_distances is None:
        sampler.features = sampler.features - sampler.features.mean(dim=0)
        sampler.squares = sampler.features.square().sum(dim=1)
        sampler.min_distances = torch.full((len(sampler.features), 1), torch.inf)
    products = sampler.features @ sampler.features[cluster_center]
    squares = sampler.squares + sampler.squares[cluster_center] - 2 * products
    sampler.min_distances = sampler.min_distances.minimum(squares[:, None])


def batches(patchcore, paths):
    for start in range(0, len(paths), BATCH):
        images = (read_image(path, as_tensor=True) for path in paths[start : start + BATCH])
        yield torch.stack([patchcore.pre_processor.transform(image) for image in images])


def timed_scores(patchcore, paths):
    network = patchcore.model.eval()
    network(next(batches(patchcore, paths)))
    start = time.perf_counter()
    scores = torch.cat([network(batch).pred_score for batch in batches(patchcore, paths)])
    return scores.flatten().tolist(), len(paths) / (time.perf_counter() - start)


def rate_with_defaults(asked):
    """Speed hangs on sizes alone, so this needs neither the weights nor the long coreset search."""
    patchcore = Patchcore(pre_trained=False)
    patches = patchcore.model.train()(next(batches(patchcore, asked["train"][:1])))
    count = int(patchcore.coreset_sampling_ratio * len(patches) * len(asked["train"]))
    patchcore.model.memory_bank = torch.randn(count, patches.shape[1])
    return timed_scores(patchcore, asked["test"][: 2 * BATCH])[1]


@torch.no_grad()
def main():
    asked, start = json.load(sys.stdin), time.perf_counter()
    KCenterGreedy.update_distances = update_distances
    patchcore = Patchcore(**asked["options"])
    patchcore.model.train().feature_extractor.eval()
    for batch in batches(patchcore, asked["train"]):
        patchcore.model(batch)
    patchcore.fit()
    seconds = time.perf_counter() - start
    scores, rate = timed_scores(patchcore, asked["test"])
    found = {"scores": scores, "seconds": seconds, "rate": rate}
    print(json.dumps({**found, "rate_with_defaults": rate_with_defaults(asked)}))


if __name__ == "__main__":
    main()

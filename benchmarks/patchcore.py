"""anomalib's PatchCore with its default model and transform, for `one_class.py`.

It runs in an environment of its own: JSON with the paths on stdin, JSON with the scores out.
"""

import json
import sys
import time

import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore

BATCH = 8


def batches(paths, transform):
    for start in range(0, len(paths), BATCH):
        images = (read_image(path, as_tensor=True) for path in paths[start : start + BATCH])
        yield torch.stack([transform(image) for image in images])


@torch.no_grad()
def main():
    paths, start = json.load(sys.stdin), time.perf_counter()
    patchcore = Patchcore()
    network, transform = patchcore.model.train(), patchcore.pre_processor.transform
    network.feature_extractor.eval()
    for batch in batches(paths["train"], transform):
        network(batch)
    patchcore.fit()
    seconds = time.perf_counter() - start

    network.eval()(next(batches(paths["test"], transform)))
    start = time.perf_counter()
    scores = torch.cat([network(batch).pred_score for batch in batches(paths["test"], transform)])
    rate = len(scores) / (time.perf_counter() - start)
    print(json.dumps({"scores": scores.flatten().tolist(), "seconds": seconds, "rate": rate}))


if __name__ == "__main__":
    main()

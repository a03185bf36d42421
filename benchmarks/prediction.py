"""`predict` from files or arrays, beside the backbone's bare forward pass and pytorch-ood's KNN
detector on the same network, views and number of training features."""

import argparse

import numpy as np
import torch
from common import describe_machine, print_table, side_by_side
from pytorch_ood.detector import KNN
from torch.nn.functional import normalize

import demur
from demur.augment.batching import to_float
from demur.base.allocator import keep_freed_memory
from demur.datasets.store import decode_all
from demur.datasets.unlabelled import every_image


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=64)
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    model = demur.load(arguments.model, device="cpu")
    network, views = model.state.networks[0], model.state.detector.needs.views
    everything = every_image(arguments.data)
    dataset = everything.subset(np.arange(arguments.images))

    def batches():
        store = decode_all(dataset, model.state.preprocess)
        return [to_float(torch.from_numpy(pixels)) for pixels in store.batches(model._batch_size)]

    def encoder(images):
        features = network(torch.cat([view(images) for view in views])).features
        return normalize(features).unflatten(0, (len(views), -1)).mean(0)

    ready = [network.normalised(torch.cat([view(batch) for view in views])) for batch in batches()]
    bank = torch.randn(model.info()["images"]["fit"], network.backbone.num_features)
    knn = KNN(encoder, k=5).fit_features(bank, torch.zeros(len(bank), dtype=torch.long))
    works = {
        "bare forward pass": lambda: [network.backbone(batch) for batch in ready],
        "demur `predict`": lambda: model.predict(dataset),
        "pytorch-ood KNN": lambda: [knn.predict(batch) for batch in batches()],
    }
    with torch.no_grad():
        seconds = side_by_side(works, warm_up=0)
    bare = seconds["bare forward pass"]
    print_table(
        [f"{len(views)} views", "Images a second", "Time against bare"],
        [[name, f"{len(dataset) / s:.1f}", f"{s / bare:.2f}"] for name, s in seconds.items()],
    )


if __name__ == "__main__":
    main()

"""AUROC on test images with each class left out of training in turn: the frozen default,
`--recipe best`, the simple form (the last class token with msp-mahalanobis), and pytorch-ood's ViM
on the simple form's features and head.

DATA has train/ and test/, or is a domain/class folder such as PACS, whose domains are pooled and
whose images alternate between training and test. The scored class takes no part in any choice.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from common import describe_machine, print_table
from pytorch_ood.detector import ViM

from demur.base.allocator import keep_freed_memory
from demur.base.options import TrainOptions
from demur.data import folders
from demur.data.dataset import Dataset
from demur.data.sources import open_labelled
from demur.data.store import decode_all
from demur.fitting.frozen import DEFAULT_SCORE, Candidate
from demur.fitting.run import prepared
from demur.metrics.detection import auroc
from demur.networks.timm_backbone import LAST_FOUR
from demur.scores.outputs import Needs


def train_and_test(data, every):
    if folders.parts_of(Path(data)):
        return open_labelled(data, "train"), open_labelled(data, "test")
    paths = list(folders.image_files(Path(data)))[::every]
    pooled = Dataset.of(Path(data).name, paths, [path.parent.name for path in paths])
    return (pooled.subset(np.arange(start, len(pooled), 2)) for start in (0, 1))


def vim_scores(trained, test):
    def features(store):
        return trained.extractor.all(store, Needs(), "Features").features.cpu()

    head, fitted = trained.model.parts.networks[0].head, features(trained.split.fit)
    detector = ViM(None, min(fitted.shape) // 2, head.weight.cpu(), head.bias.cpu())
    detector.fit_features(fitted, torch.from_numpy(trained.split.fit.labels))
    return detector.predict_features(features(test)).numpy()


def measure(data, arguments):
    train, test = train_and_test(data, arguments.every)
    names = train.classes[:: -(-len(train.classes) // arguments.most_classes)]
    results = defaultdict(list)
    with prepared(train, TrainOptions(recipe="best", quiet=True)) as (strategy, inputs):
        simple = Candidate(inputs.preprocess.height, (), "msp-mahalanobis")
        default = Candidate(simple.side, LAST_FOUR, DEFAULT_SCORE)
        for name in names:
            for kind, chosen in (("Simple", simple), ("Default", default), ("`best`", None)):
                rest = inputs.without(name)
                trained = strategy.fit_as(rest, chosen) if chosen else strategy.fit(rest)
                store = decode_all(test, trained.model.parts.preprocess)
                new, judged = store.labels == test.classes.index(name), trained.judge(store)
                if chosen is simple:
                    scores = vim_scores(trained, store)
                    results["ViM"].append([auroc(scores[~new], scores[new])])
                ranking = auroc(judged.score[~new], judged.score[new])
                results[kind].append([ranking, judged.unknown[new].mean()])
            parts = trained.model.parts
            picked = parts.score, parts.preprocess.height, parts.networks[0].spec.readout
            print(name, {kind: round(found[-1][0], 3) for kind, found in results.items()}, picked)
    means = [" / ".join(f"{100 * m:.1f}" for m in np.mean(v, axis=0)) for v in results.values()]
    return [Path(data).name, f"{len(names)} of {len(train.classes)}", *means]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--most-classes", type=int, default=7)
    parser.add_argument("--every", type=int, default=2, help="keep every Nth image of domain data")
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    header = ["AUROC / caught", "Classes", "ViM", "Simple", "Default", "`best`"]
    print_table(header, [measure(data, arguments) for data in arguments.data])


if __name__ == "__main__":
    main()

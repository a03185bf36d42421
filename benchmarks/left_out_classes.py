"""AUROC on test images with each class left out of training in turn, and the share of that class
caught where 5% of known test images are refused. Beside each recipe stands the best, on these very
test images, of pytorch-ood's detectors on the same features and head.

DATA has train/ and test/, or is a domain/class folder such as PACS, whose domains are pooled and
whose images alternate between training and test. The scored class takes no part in any choice.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from common import describe_machine, print_table
from pytorch_ood import detector as ood

from demur.base.allocator import keep_freed_memory
from demur.base.options import TrainOptions
from demur.datasets.dataset import Dataset
from demur.datasets.readers import folders
from demur.datasets.resolve import resolve
from demur.datasets.store import decode_all
from demur.fitting.run import prepared
from demur.metrics.detection import auroc, tnr_at_tpr95
from demur.scores.registry import plain_needs

RIVALS = {
    "ViM": lambda head, count: ood.ViM(None, count // 2, head.weight, head.bias),
    "KNN": lambda head, count: ood.KNN(None, k=1),
    "Mahalanobis": lambda head, count: ood.Mahalanobis(None),
    "RMD": lambda head, count: ood.RMD(None),
    "NNGuide": lambda head, count: ood.NNGuide(None, head),
    "fDBD": lambda head, count: ood.fDBD(None, head),
    "NCI": lambda head, count: ood.NCI(None, head),
}


def train_and_test(data, every):
    if "train" in resolve(data):
        return resolve(data).labelled("train"), resolve(data).labelled("test")
    paths = list(folders.image_files(Path(data)))[::every]
    pooled = Dataset.of(Path(data).name, paths, [path.parent.name for path in paths])
    return (pooled.subset(np.arange(start, len(pooled), 2)) for start in (0, 1))


@torch.no_grad()
def rivals_scores(result, test):
    """Several backbones' features stand side by side, under the mean of their heads."""
    extractor, heads = result.extractor, [one.head for one in result.extractor.networks]
    needs = plain_needs(extractor.networks)
    fitted, tested = (
        extractor.remembered(images, needs).joined_features.cpu()
        for images in (result.split.fit, test)
    )
    weight = torch.cat([one.weight for one in heads], dim=1).cpu() / len(heads)
    bias = torch.stack([one.bias for one in heads]).mean(dim=0).cpu()
    # In the span of the features every distance and logit is the same, and far quicker to get.
    basis = torch.linalg.qr(torch.cat([fitted, tested]).T).Q
    head = torch.nn.Linear(basis.shape[1], len(bias)).requires_grad_(False)
    head.weight[:], head.bias[:] = weight @ basis, bias
    fitted, tested, labels = fitted @ basis, tested @ basis, result.split.fit.labels
    scores = {"MaxLogit": ood.MaxLogit(None).predict_logits(head(tested)).numpy()}
    for name, make in RIVALS.items():
        detector = make(head, min(fitted.shape))
        detector.fit_features(fitted, torch.from_numpy(labels))
        scores[name] = detector.predict_features(tested).numpy()
    return scores


def measure(data, recipe, arguments):
    train, test = train_and_test(data, arguments.every)
    names = train.classes[:: -(-len(train.classes) // arguments.most_classes)]
    found, at_threshold = defaultdict(list), []
    with prepared(train, TrainOptions(recipe=recipe, quiet=True)) as (strategy, inputs):
        images = decode_all(test, inputs.preprocess)
        for name in names:
            result = strategy.fit(inputs.without(name))
            is_new, verdicts = images.labels == test.classes.index(name), result.judge(images)
            for kind, scores in {"demur": verdicts.score, **rivals_scores(result, images)}.items():
                sides = scores[~is_new], scores[is_new]
                found[kind].append([auroc(*sides), tnr_at_tpr95(*sides)])
            at_threshold.append([verdicts.unknown[~is_new].mean(), verdicts.unknown[is_new].mean()])
            chosen = result.description["backbones"], result.fitted.score
            print(name, np.round(found["demur"][-1], 3), *chosen, flush=True)
    means = {kind: np.mean(rows, axis=0) for kind, rows in found.items()}
    ours, rival = means.pop("demur"), max(means, key=lambda kind: means[kind][0])
    row = [Path(data).name, f"{len(names)} of {len(train.classes)}", f"`{recipe}`", pair(ours)]
    row += [f"{pair(means[rival])}, {rival}", pair(np.mean(at_threshold, axis=0))]
    print(row, flush=True)
    return row


def pair(shares):
    return f"{100 * shares[0]:.1f} / {100 * shares[1]:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--recipes", nargs="+", default=["fast", "auto", "best"])
    parser.add_argument("--most-classes", type=int, default=12)
    parser.add_argument("--every", type=int, default=3, help="keep every Nth image of domain data")
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    header = ["Data", "Classes", "Recipe", "AUROC / caught", "pytorch-ood"]
    rows = [measure(data, one, arguments) for data in arguments.data for one in arguments.recipes]
    print_table([*header, "False alarms / caught at the model's threshold"], rows)


if __name__ == "__main__":
    main()

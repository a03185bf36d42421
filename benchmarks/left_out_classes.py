"""Each class is left out of training in turn, and plays the unknown.

A pair is the AUROC, and the share of that class caught where 5% of the known images are refused.
Beside demur stand a linear probe with its max softmax, and the best, on these very images, of
pytorch-ood's detectors. Both have the features of demur's first backbone.

Each DATA has train/ and test/. To decide anything, use --within-training, which never opens test/.
Features are cached, so give the cache room for all the sets: DEMUR_CACHE_GB=4.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import describe_machine, print_table

from demur.base.allocator import keep_freed_memory
from demur.base.options import TrainOptions, parse_assignments
from demur.calibration import splits
from demur.datasets.resolve import resolve
from demur.datasets.store import decode_all
from demur.features.outputs import Needs
from demur.fitting.features import Extractor
from demur.fitting.run import prepared
from demur.metrics.detection import auroc, tnr_at_tpr95
from demur.training.linear_head import fit_head

PROBE = "Linear probe"


def rivals_scores(fitted, labels, tested):
    from pytorch_ood import detector as ood

    # In the span of the features every distance and logit is the same, and far quicker to get.
    basis = torch.linalg.qr(torch.cat([fitted, tested]).T).Q
    fitted, tested = fitted @ basis, tested @ basis
    head = fit_head(fitted, labels, int(labels.max()) + 1)
    scores = {
        PROBE: ood.MaxSoftmax(None).predict_logits(head(tested)),
        "MaxLogit": ood.MaxLogit(None).predict_logits(head(tested)),
    }
    for detector in (
        ood.ViM(None, min(fitted.shape) // 2, head.weight, head.bias),
        ood.KNN(None, k=1),
        ood.Mahalanobis(None),
        ood.RMD(None),
        ood.NNGuide(None, head),
        ood.fDBD(None, head),
        ood.NCI(None, head),
    ):
        detector.fit_features(fitted, labels)
        scores[type(detector).__name__] = detector.predict_features(tested)
    return {name: values.numpy() for name, values in scores.items()}


def measure(data, arguments):
    options = TrainOptions.gather({"quiet": True, **parse_assignments(arguments.set)})
    with prepared(resolve(data).labelled("train"), options) as (strategy, inputs), torch.no_grad():
        whole = strategy.fit(inputs)
        if arguments.within_training:
            is_held = splits.folds(whole.inputs.images, "random", seed=1) % 3 == 1
            fit, test = (inputs.images.subset(np.flatnonzero(one)) for one in (~is_held, is_held))
            inputs = replace(inputs, images=fit)
            whole = strategy.fit(inputs)
        else:
            test = decode_all(resolve(data).labelled("test"), inputs.preprocess)
        test = test.among(inputs.classes)
        verdicts, found = whole.judge(test), defaultdict(list)
        overall = [(verdicts.guess == test.labels).mean(), verdicts.unknown.mean()]
        memory = next(iter(strategy.memories.values()))
        first = Extractor([memory.cache.network], [memory])
        for label, name in list(enumerate(inputs.classes))[:: arguments.every]:
            result, is_new = strategy.fit(inputs.without(name)), test.labels == label
            verdicts, fit = result.judge(test), result.split.fit
            scores = {"demur": verdicts.score}
            if arguments.rivals:
                fitted, tested = (
                    first.remembered(one, Needs()).features.cpu() for one in (fit, test)
                )
                scores |= rivals_scores(fitted, torch.from_numpy(fit.labels), tested)
            for kind, values in scores.items():
                sides = values[~is_new], values[is_new]
                found[kind].append([auroc(*sides), tnr_at_tpr95(*sides)])
            found["own"].append([verdicts.unknown[side].mean() for side in (~is_new, is_new)])
        if arguments.rivals:
            fitted, tested = (
                first.remembered(one, Needs()).features for one in (inputs.images, test)
            )
            head = fit_head(fitted, first.labels(inputs.images.labels), len(inputs.classes))
            probe_accuracy = (head(tested).argmax(dim=1).cpu().numpy() == test.labels).mean()
    means = {kind: np.mean(rows, axis=0) for kind, rows in found.items()}
    expected = whole.description.get("expected_caught") or np.nan
    figures, rival = [*overall, *means.pop("demur"), *means.pop("own"), expected], ""
    if arguments.rivals:
        rival = max(means, key=lambda kind: means[kind][0])
        figures += [*means[rival], probe_accuracy, *means[PROBE]]
    print(row(Path(data).name, figures, rival), whole.description["backbones"], flush=True)
    return figures, rival


def row(name, figures, rival=""):
    accuracy, alarms, area, caught, own_alarms, own_caught, expected, *rivals = 100 * np.array(
        figures
    )
    cells = [name, f"{accuracy:.1f}", f"{alarms:.1f}", f"{area:.1f} / {caught:.0f}"]
    cells += [f"{own_alarms:.1f} / {own_caught:.0f}", f"{expected:.0f}"]
    if rivals:
        cells.append("{:.1f} / {:.0f}".format(*rivals[:2]) + f", {rival}" * bool(rival))
        cells.append("{:.1f}; {:.1f} / {:.0f}".format(*rivals[2:]))
    return cells


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", nargs="+")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="as recipe=fast")
    parser.add_argument("--within-training", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="leave out only every Nth class")
    parser.add_argument("--no-rivals", dest="rivals", action="store_false")
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    results = {Path(data).name: measure(data, arguments) for data in arguments.data}
    rows = [row(name, *result) for name, result in results.items()]
    rows.append(row("Mean", np.mean([figures for figures, _ in results.values()], axis=0)))
    header = ["Data", "Accuracy", "False alarms", "A class left out", "At its own threshold"]
    header += ["Expected catch", "pytorch-ood's best", PROBE]
    print_table(header[: len(rows[0])], rows)


if __name__ == "__main__":
    main()

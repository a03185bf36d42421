import numpy as np
import pytest
from support import CLASSES, chequered, tinted

import demur
from demur import DemurError


def test_a_model_does_not_differ_from_itself(model, model_file, photos, others):
    found = demur.compare(model, model_file, photos, others)
    assert found.outcome == "same" and found.changed == [] and found.images == 90
    measured = demur.evaluate(model, photos, others)
    assert found.figures.accuracy.new == measured.accuracy
    assert found.figures.auroc.old == pytest.approx(measured.unknown.others.auroc)


def test_classes_match_by_name_and_a_worse_model_is_called_so(weights, frozen_file, photos):
    images, labels = tinted(30, seed=3)
    reordered = demur.train((images, 2 - labels, CLASSES[::-1]), backbone=weights)
    swapped = demur.train((images, labels, CLASSES[::-1]), backbone=weights)
    assert demur.compare(frozen_file, reordered, photos).figures.accuracy.difference == 0

    found = demur.compare(frozen_file, swapped, photos)
    assert found.outcome == "worse" and found.figures.accuracy.interval[1] < -0.4
    assert found.changed[0]["old"] == found.changed[0]["truth"] != found.changed[0]["new"]
    assert demur.compare(swapped, frozen_file, photos).outcome == "better"
    with pytest.raises(DemurError, match="trained on all the known images"):
        demur.compare(frozen_file, reordered, photos / "train")


def test_a_trade_is_called_mixed(model, photos):
    nearly = np.roll(tinted(20, seed=4)[0], 1, axis=1)
    strict = demur.calibrate(model, tinted(30, seed=9)[0], false_alarm=0.7)
    assert demur.compare(model, strict, photos, nearly).outcome == "mixed"


def test_known_images_of_other_classes_alone_are_refused(model):
    with pytest.raises(DemurError, match="Classes match by name"):
        demur.compare(model, model, (chequered(4), ["x"] * 4))

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power, orth
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import f_classif

from demur.networks.colours import colour_histogram
from demur.scores import discriminant
from demur.scores.discriminant import MEASURES, Discriminant
from demur.scores.readouts import Readout, place_weights, voted
from demur.scores.spec import ReadoutSpec


def clouds(count, size, classes=4):
    labels = torch.arange(count) % classes
    points = torch.randn(count, size) @ torch.randn(size, size) / size**0.5
    return points + 2 * torch.randn(classes, size)[labels] + 1, labels


@pytest.mark.parametrize(("count", "size"), [(40, 90), (200, 12)])
def test_the_measures_are_those_of_the_whole_covariance(count, size):
    points, labels = clouds(count, size)
    fitted, fresh = Discriminant(), clouds(8, size)[0]
    fitted.fit(points, labels, 4)
    each = torch.stack([fitted(fresh, torch.full((8,), label)) for label in range(4)])
    axis, distance, span, *bearings = each.double().numpy().T
    assert fitted.spans(fresh).numpy() == pytest.approx(span, rel=1e-3)
    points, fresh = points.double().numpy(), fresh.double().numpy()
    means = np.stack([points[labels == label].mean(0) for label in range(4)])
    within = np.cov((points - means[labels]).T, bias=True)

    def whitening(ridge):
        return fractional_matrix_power(within + ridge * within.trace() * np.eye(size), -0.5).real

    apart = fresh[:, None] - means
    expected = np.square(apart @ whitening(discriminant._DISTANCE_RIDGE)).sum(2)
    assert distance == pytest.approx(expected, rel=2e-3)
    white = whitening(discriminant._RIDGE)
    centred = (means - means.mean(0)) @ white
    expected = np.square(apart @ white @ orth(centred.T, 1e-9)).sum(2)
    assert span == pytest.approx(expected / np.square(centred).sum(1).mean(), rel=2e-3)
    start = (1 - discriminant._TO_ZERO) * means.mean(0)
    axes = (means - start) @ white
    lengths = np.linalg.norm(axes, axis=1)
    expected = -((fresh - start) @ white @ axes.T) / lengths / np.sqrt(lengths.mean())
    assert axis == pytest.approx(expected, rel=2e-3, abs=2e-3)
    squared = np.square(apart).sum(2) + discriminant._LEAST_STEP * within.trace()
    at_means = -lengths / np.sqrt(lengths.mean())
    expected = (axis - at_means) / np.sqrt(squared), distance / squared, span / squared
    assert np.array(bearings) == pytest.approx(np.array(expected), rel=2e-3, abs=2e-3)


def test_a_bearing_tells_a_new_kind_from_an_odd_image_that_lies_farther_off():
    ways = torch.eye(40)
    means, labels = 4 * ways[:3], torch.arange(600) % 3
    fitted = Discriminant()
    fitted.fit(means[labels] + 0.3 * torch.randn(600, 40), labels, 3)
    odd, new = means[0] + 9 * ways[9] + 2 * ways[1], means[0] + 1.5 * ways[1]
    points = torch.stack([odd, new, fitted.centre + fitted.means[0]])
    found = dict(zip(MEASURES, fitted(points, torch.zeros(3).long()).T, strict=True))
    assert found["span"][0] > found["span"][1]
    assert found["span-bearing"][1] > 5 * found["span-bearing"][0]
    assert found["span-bearing"][2] == pytest.approx(0, abs=1e-6)


def test_with_ample_images_it_names_as_scikit_learns_discriminant_does():
    labels = torch.arange(2400) % 3
    points = torch.randn(2400, 6) * torch.tensor([1, 1, 2, 2, 3, 3]) + torch.randn(3, 6)[labels]
    fitted = Discriminant()
    fitted.fit(points, labels, 3)
    guesses = voted([fitted], [points], torch.ones(1))[0].argmax(1).numpy()
    assert (
        np.mean(guesses == LinearDiscriminantAnalysis().fit(points, labels).predict(points)) > 0.99
    )


@pytest.mark.parametrize("present", [[0, 2], [1]])
def test_a_class_without_images_is_never_named(present):
    points, labels = clouds(30, 8, len(present))
    fitted = Discriminant()
    fitted.fit(points, torch.tensor(present)[labels], 3)
    logits, measures = voted([fitted], [torch.randn(50, 8)], torch.ones(1))
    assert measures.isfinite().all() and set(logits.argmax(1).tolist()) <= set(present)


def test_place_weights_follow_the_analysis_of_variance():
    labels = torch.arange(90) % 3
    cells = torch.randn(90, 2, 2, 1) + labels.view(-1, 1, 1, 1) * torch.tensor([[0.8], [2]])
    f = f_classif(cells.flatten(1), labels)[0]
    shares = 2 * f / (2 * f + 87) - 2 / 90
    assert place_weights(cells, labels).flatten().numpy() == pytest.approx(
        (shares / shares.max()) ** 4, rel=1e-3
    )


@pytest.mark.parametrize(
    ("where", "words"),
    [(np.s_[3:5, 3:5], "the centre"), (np.s_[:2, 6:], "the top right"), (np.s_[:], "across")],
)
def test_a_reason_names_the_place(where, words):
    readout, places = Readout(ReadoutSpec("cells:-1")), torch.zeros(8, 8)
    places[where] = 1
    readout.register_buffer("places", places)
    assert words in readout.reason


def test_colours_are_numpys_histogram_at_any_brightness():
    levels = torch.randint(6, (1, 3, 24, 12))
    image = torch.cat([levels, 5 - levels], dim=3) / 5  # its mean brightness is a half
    counts = np.histogramdd(image[0].flatten(1).T.numpy(), 6, [(-0.1, 1.1)] * 3)[0]
    for light in (1, 0.4):
        shares = colour_histogram(light * image)[0].square().numpy()
        assert shares == pytest.approx(counts.flatten() / 576, abs=1e-4)

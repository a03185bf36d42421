from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from demur.research import catalogue
from demur.research.claims import GROUPS, Claim, Measured, Reading, Training

CLAIM = Claim("", {"puzzle": 0.5}, {"puzzle": False})
WITH_CLAIMS = {one.name: one for one in catalogue.shipped() if one.claims}
LEARNT = Training("plain", 80, 10, 1000, 6, 6)


def measured(settings, values, paper=None, training=LEARNT, error=0):
    """Its jackknife has this standard error."""
    moves = np.resize([1, -1], GROUPS) * error / np.sqrt(GROUPS - 1)
    readings = [None if one is None else Reading(one, one + moves, training) for one in values]
    return Measured(settings, paper, readings)


def cells(ahead, behind, **settings):
    return [measured({"puzzle": 0.5, **settings}, ahead), measured(settings, behind)]


@pytest.mark.parametrize(
    ("ahead", "behind", "verdict"),
    [
        ([88], [86], "held"),
        ([86], [88], "not held"),
        ([86.5], [86], "within the spread"),
        ([None], [86], "not checked"),
    ],
)
def test_one_seed_must_lead_by_a_point(ahead, behind, verdict):
    assert CLAIM.check(cells(ahead, behind))["verdict"] == verdict


def test_one_seed_is_allowed_more_by_the_share_of_the_sets_that_are_noise():
    photos, noise = (cells([95], [85], unknown=name) for name in ("svhn", "uniform-noise"))
    found = [CLAIM.check(one) for one in (photos, photos + noise, noise)]
    assert [one["reach"] for one in found] == pytest.approx([1, 10.5, 20])
    assert [one["verdict"] for one in found] == ["held", *["within the spread"] * 2]


@pytest.mark.parametrize(
    ("option", "verdict"),
    [("width", "held"), ("backbone", "not checked"), ("puzzle_label", "not checked")],
)
def test_an_option_for_every_run_must_leave_what_is_compared(option, verdict):
    two = cells([88], [86], backbone="a") + cells([88], [86], backbone="b")
    assert CLAIM.check(two, changed=[option])["verdict"] == verdict


def test_a_claim_may_be_about_all_sets_but_some():
    three = [
        one
        for name, lead in zip("abc", (9, 2, 4), strict=True)
        for one in cells([80 + lead], [80], unknown=name)
    ]
    assert replace(CLAIM, unless={"unknown": "a"}).check(three)["gap"] == pytest.approx(3)


def test_seeds_are_weighed_as_by_welchs_test():
    random, verdicts = np.random.default_rng(0), []
    for _ in range(60):
        ahead, behind = random.normal(80, [[2], [0.5]], (2, 3)) + random.normal(0, 2, (2, 1))
        test = stats.ttest_ind(ahead, behind, equal_var=False, alternative="greater")
        expected = {test.pvalue < 0.05: "held", test.pvalue > 0.95: "not held"}
        verdicts.append(CLAIM.check(cells(ahead, behind))["verdict"])
        assert verdicts[-1] == expected.get(True, "within the spread")
    assert len(set(verdicts)) == 3


def test_few_test_images_hide_a_lead_unless_they_move_both_sides_alike():
    ahead = measured({"puzzle": 0.5}, [90], error=3)
    unsure = CLAIM.check([ahead, measured({}, [86])])
    assert (unsure["error"], unsure["verdict"]) == (pytest.approx(3), "within the spread")
    assert CLAIM.check([ahead, measured({}, [86], error=3)])["verdict"] == "held"


@pytest.mark.parametrize(
    ("training", "reason"),
    [
        (LEARNT._replace(accuracy=10), "chance is 10%"),
        (LEARNT._replace(accuracy=91, chance=90), "chance is 90%"),
        (LEARNT._replace(accuracy=80, chance=50, images=10), "of 10 images"),
        (LEARNT._replace(recipe="csi", epochs=4, declared_epochs=21), "csi ran 4 of its 21 epochs"),
    ],
)
def test_a_side_that_did_not_learn_or_was_cut_short_decides_nothing(training, reason):
    for values in ([50], [99]):
        found = CLAIM.check([measured({"puzzle": 0.5}, [80]), measured({}, values, None, training)])
        assert found["verdict"] == "not checked" and reason in found["reason"]


@pytest.mark.parametrize(("best", "verdict"), [(95, "held"), (83, "not held")])
def test_far_more_is_more_than_a_multiple_of_the_lesser_gain(best, verdict):
    claim = Claim("", {"views": 3}, {"views": 2}, baseline={"views": 1}, factor=2)
    figures = {1: 70, 2: 80, 3: best}
    found = claim.check([measured({"views": views}, [one]) for views, one in figures.items()])
    assert (found["gap"], found["verdict"]) == ((best - 70) - 2 * (80 - 70), verdict)


def test_a_set_counts_only_if_both_sides_have_it_and_less_error_is_better():
    found = CLAIM.check(cells([90], [87], unknown="a") + cells([10], [None], unknown="b"))
    assert found["gap"] == 3
    calibrated = Claim("", CLAIM.ahead, CLAIM.behind, {"metric": "ece"})
    assert calibrated.check(cells([2], [5], metric="ece"))["gap"] == 3


def test_a_side_is_not_judged_by_its_survivors():
    diverged = measured({"puzzle": 0.5, "learning_rate": 9}, [None])
    assert CLAIM.check([*cells([90], [80]), diverged])["verdict"] == "not checked"


def test_the_papers_lead_covers_the_cells_that_ours_does():
    def pair(unknown, printed, ours):
        sides = {"puzzle": 0.5, "unknown": unknown}, {"unknown": unknown}
        return [measured(*cell) for cell in zip(sides, ours, printed, strict=True)]

    ran, not_run = pair("a", (89, 87), ([80], [81])), pair("b", (100, 90), ([None], [None]))
    assert CLAIM.check(ran + not_run)["paper"] == 2
    assert CLAIM.check(not_run)["paper"] == 10


@pytest.mark.parametrize("name", WITH_CLAIMS)
def test_every_claim_holds_on_the_papers_own_figures(name):
    printed = [
        Measured(panel.cell(row, column, measure), panel.paper(row, c, m), [None])
        for panel in WITH_CLAIMS[name].panels
        for row in panel.rows
        for c, column in enumerate(panel.columns)
        for m, measure in enumerate(panel.measures)
        if not column.get("mean")
    ]
    for claim in WITH_CLAIMS[name].claims:
        assert claim.check(printed)["paper"] + claim.margin > 0, claim.text

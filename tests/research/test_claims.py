import pytest

from demur.research import catalogue
from demur.research.claims import Claim, Measured

CLAIM = Claim("", {"puzzle": 0.5}, {"puzzle": False})
WITH_CLAIMS = {one.name: one for one in catalogue.shipped() if one.claims}


def cells(ahead, behind, **settings):
    return [Measured({"puzzle": 0.5, **settings}, None, ahead), Measured(settings, None, behind)]


@pytest.mark.parametrize(
    ("ahead", "behind", "verdict"),
    [
        ([90, 92, 94], [85, 86, 87], "held"),
        ([85, 86, 87], [90, 92, 94], "not held"),
        ([86, 88, 90], [85, 86, 87], "within the spread"),  # 2 against the root of 4 + 1
        ([88], [86], "held"),
        ([86.5], [86], "within the spread"),
        ([None], [86], "not run"),
    ],
)
def test_verdicts_by_hand(ahead, behind, verdict):
    assert CLAIM.check(cells(ahead, behind))["verdict"] == verdict


def test_a_set_counts_only_if_both_sides_have_it_and_less_error_is_better():
    found = CLAIM.check(cells([90], [87], unknown="a") + cells([10], [None], unknown="b"))
    assert found["gap"] == 3
    calibrated = Claim("", CLAIM.ahead, CLAIM.behind, {"metric": "ece"})
    assert calibrated.check(cells([2], [5], metric="ece"))["gap"] == 3


def test_the_papers_lead_covers_the_cells_that_ours_does():
    def pair(unknown, printed, ours):
        sides = {"puzzle": 0.5, "unknown": unknown}, {"unknown": unknown}
        return [Measured(*cell) for cell in zip(sides, printed, ours, strict=True)]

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

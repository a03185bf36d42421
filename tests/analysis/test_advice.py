import pytest

from demur.analysis.audit.advice import advise
from demur.base.options import TrainOptions
from demur.fitting.planning.plan import stronger_option

POOR_CATCH = {
    "caught": 0.2,
    "classes": {},
    "accuracy": 0.95,
    "ece": 0.02,
    "false_alarm": 0.05,
    "corruptions": {"unchanged": 0.05},
    "corruption_images": 100,
    "conflicts": [],
    "mislabelled": [],
}
BOTH = "--backbone dinov2-with-registers-base,siglip2-base,"


@pytest.mark.parametrize(
    ("asked", "ran", "images", "first_idea"),
    [
        ({"recipe": "fast"}, "frozen", 500, BOTH),
        ({}, "frozen", 500, "more varied images"),
        ({}, "frozen", 3000, BOTH),
        ({"recipe": "best"}, "frozen", 3000, "more varied images"),
        ({"speed": 100}, "frozen", 3000, "more varied images"),
        ({}, "scratch", 9000, "--recipe scratch-pair,"),
        ({"turns": False}, "scratch", 9000, "more varied images"),
        ({"recipe": "best"}, "scratch-pair", 9000, "more varied images"),
    ],
)
def test_an_option_is_advised_only_if_it_makes_another_model(asked, ran, images, first_idea):
    (advice,) = advise(POOR_CATCH, stronger_option(ran, TrainOptions(**asked), images))
    assert f"Try {first_idea}" in advice

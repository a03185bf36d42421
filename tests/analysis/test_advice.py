import pytest

from demur.analysis.audit.advice import advise
from demur.base.options import TrainOptions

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


@pytest.mark.parametrize(
    ("asked", "ran", "first_idea"),
    [
        ("fast", "frozen", "--recipe auto"),
        ("auto", "scratch", "--recipe best"),
        ("auto", "frozen", "more varied images"),
        ("best", "scratch-pair", "more varied images"),
    ],
)
def test_another_recipe_is_advised_only_if_it_makes_another_model(asked, ran, first_idea):
    (advice,) = advise(POOR_CATCH | {"recipe": ran}, TrainOptions(recipe=asked))
    assert f"Try {first_idea}" in advice

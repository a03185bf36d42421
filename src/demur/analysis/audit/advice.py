"""What to do about each bad figure of an audit."""

from typing import Any

from demur.base.text import listing

_POOR_AUROC, _POOR_CATCH, _POOR_ACCURACY, _POOR_ECE = 0.8, 0.5, 0.8, 0.1


def advise(figures: dict[str, Any], stronger_option: str | None) -> list[str]:
    advice = []
    if figures["caught"] < _POOR_CATCH:
        stronger = f"{stronger_option}, " if stronger_option else ""
        advice.append(
            f"Most images of a new kind would pass. Try {stronger}more varied images of each "
            "class, or a higher --false-alarm."
        )
    for name, found in figures["classes"].items():
        if found["auroc"] < _POOR_AUROC and found["mistaken_for"]:
            advice.append(
                f"A kind like '{name}' would pass as '{found['mistaken_for']}'. If you can name "
                "such kinds, give some twenty images of each as --outliers, or as a class."
            )
    if figures["accuracy"] < _POOR_ACCURACY:
        advice.append(
            f"It names only {figures['accuracy']:.0%} of the images rightly. Add images of the "
            "classes that it confuses, or merge those that look the same."
        )
    if figures["ece"] > _POOR_ECE:
        advice.append("Its confidence is off. Run `demur calibrate` on more labelled images.")
    advice += _on_corruptions(figures)
    if figures["conflicts"] or figures["mislabelled"]:
        advice.append("Some labels look wrong. Check the files listed, and move or remove them.")
    return advice


def advise_on_flaws(figures: dict[str, Any]) -> list[str]:
    advice = _on_corruptions(figures)
    if not all(found["smallest"] for found in figures["flaws"].values()):
        advice.append(
            "Good images vary more than such flaws do. Keep the part and the light steady, judge "
            "only the part with --region, or add good images."
        )
    if figures["strays"]:
        advice.append(
            "Some images do not look good. Check the files listed, and remove faulty ones."
        )
    return advice


def _on_corruptions(figures: dict[str, Any]) -> list[str]:
    rates, rate = figures["corruptions"], figures["false_alarm"]
    # A few of so small a sample are alarms by chance.
    limit = max(2 * rate, rates["unchanged"] + 3 / figures["corruption_images"])
    if fragile := [name for name, found in rates.items() if found > limit]:
        cure = "Add such images to the training set, or run `demur calibrate` on them."
        return [f"False alarms jump under {listing(fragile)}. {cure}"]
    return []

"""What a model is, as a table."""

from collections.abc import Iterator
from typing import Any

from demur.base.text import counted, duration, listing
from demur.cli.printing import table

Info = dict[str, Any]
Rows = Iterator[tuple[str, str]]


def show(info: Info) -> None:
    rows = [("Classes", f"{len(info['classes'])}: {listing(info['classes'], 12)}")]
    if "recipe" in info:
        rows += [*_making(info), *_quality(info), *_promises(info), *_notes(info)]
    else:  # an export of format version 1 says no more than this
        rows += [("Input", _size(info)), ("Score", info["score"])]
        rows.append(("Threshold", f"for {info['false_alarm'] * 100:g}% false alarms"))
    if "export" in info:
        rows.append(("Exported", f"in {info['export']['precision']}"))
    table([], rows)


def _size(info: Info) -> str:
    return f"{info['preprocess']['width']} x {info['preprocess']['height']} pixels"


def _making(info: Info) -> Rows:
    network = f"{' and '.join(info.get('backbones', [info['backbone']]))} at {_size(info)}"
    if "epochs" in info:
        network += f", width {info['width']:g}, {counted(info['epochs'], 'epoch')}"
    images = info["images"]
    held = f"{images['held_out']:,} ({images['tune']:,} tune, {images['calibrate']:,} calibrate)"
    if info["approximate"] and not images["held_out"] and info["recipe"] != "wrapped":
        held = f"none; all {images['calibrate']:,} calibrate, by cross-fitting"
    yield "Recipe", f"{info['recipe']}. {info['why']}".strip(". ")
    yield "Network", network
    yield "Score", f"{info['score']}, {counted(info['views'], 'view')}"
    yield "Fitted on", f"{images['fit']:,} images, in {duration(info['seconds'])}"
    yield "Held out", held


def _quality(info: Info) -> Rows:
    if len(info["classes"]) > 1:
        yield "Accuracy", f"{info['accuracy']:.1%} on images that it had not seen"
        yield "ECE", f"{info['ece']:.1%} at temperature {info['temperature']:.3g}"


def _promises(info: Info) -> Rows:
    if isinstance(info["threshold"], dict):
        threshold = ", ".join(f"{name} {value:.4g}" for name, value in info["threshold"].items())
    else:
        threshold = f"{info['threshold']:.4g}"
    promise = "approximately" if info["approximate"] else "on average"
    if info["confidence"] is not None:
        promise = f"with {info['confidence']:.0%} confidence"
    yield "Threshold", f"{threshold}, for {info['false_alarm'] * 100:g}% false alarms {promise}"
    if bound := info["error_bound"]:
        most, confidence = bound["max_error"] * 100, bound["confidence"]
        yield "Wrong answers", f"at most {most:g}%, with {confidence:.0%} confidence"
        yield "Unsure", f"about {bound['unsure_share']:.0%} of known images will go to a person"
    if sets := info["label_sets"]:
        yield "Label sets", f"hold the true class for {sets['coverage'] * 100:g}% of known images"


def _notes(info: Info) -> Rows:
    if info["heat_maps"]:
        yield "Heat maps", "yes"
    if info["adjustments"]:
        yield "Adjusted for", " and ".join(info["adjustments"])
    if info["allowances"]:
        yield "Own threshold", f"for {listing(list(info['allowances']))}"
    if info.get("too_few"):
        yield "Too few", f"images of {listing(info['too_few'])} for a rate of their own"
    if info.get("near_copies"):
        yield "Near copies", f"{info['near_copies']:,} images, kept on one side of each split"
    if skipped := info["images"]["skipped"]:
        yield "Skipped", f"{skipped} unreadable files"
    if again := info.get("calibrated_on"):
        yield "Recalibrated", f"on {again['images']:,} images of {again['data']}"

"""What a model is, as a table."""

from collections.abc import Iterator
from typing import Any

from demur.base.text import counted, duration, listing
from demur.cli.printing import table

Info = dict[str, Any]
Rows = Iterator[tuple[str, str]]
_POOR_CATCH, _ENOUGH_A_CLASS = 0.5, 20
_ADJUSTMENTS = {
    "wear": ("Forgives", "blur, dim light, noise, compression, shifts (--no-wear if faults)"),
    "rejects": ("Taught to refuse", "images like those of --outliers"),
}


def show(info: Info) -> None:
    rows = [("Classes", f"{len(info['classes'])}: {listing(info['classes'], 12)}")]
    if "recipe" in info:
        rows += [*_making(info), *_quality(info), *_promises(info), *_forecast(info)]
        rows += [*_speed(info), *_notes(info)]
    else:  # an export of format version 1 says no more than this
        rows += [("Input", _size(info)), ("Score", info["score"])]
        rows.append(("Threshold", f"for {info['false_alarm'] * 100:g}% false alarms"))
    if "export" in info:
        rows.append(("Exported", f"in {info['export']['precision']}"))
    table([], rows)


def _size(info: Info) -> str:
    size = f"{info['preprocess']['width']} x {info['preprocess']['height']} pixels"
    region = info["preprocess"].get("region")
    return f"{size}, from the region {','.join(map(str, region))}" if region else size


def _making(info: Info) -> Rows:
    network = f"{' and '.join(info.get('backbones', [info['backbone']]))} at {_size(info)}"
    if "epochs" in info:
        network += f", width {info['width']:g}, {counted(info['epochs'], 'epoch')}"
    yield "Recipe", f"{info['recipe']}. {info['why']}".strip(". ")
    yield "Network", network
    if info.get("pretrained"):
        licence = info.get("weights_licence") or "not stated; ask their publisher"
        yield "Licence", f"of the pretrained weights in this file: {licence}"
    views = f", from {info['views']} views of each image" if info["views"] > 1 else ""
    yield "Score", f"{info['score']}{views}"
    how = f" in {duration(info['seconds'])}"
    if taught := info.get("taught"):
        how = f"; taught in {counted(taught['rounds'], 'round')}"
    yield "Learnt from", counted(info["images"]["fit"], "image") + how
    yield "Checked on", _checked_on(info)


def _checked_on(info: Info) -> str:
    images = info["images"]
    if info["approximate"] and info["recipe"] != "wrapped":
        return f"{images['calibrate']:,} images, each judged by a model that was fitted without it"
    return f"{counted(images['calibrate'], 'image')} that it did not learn from"


def _quality(info: Info) -> Rows:
    if len(info["classes"]) > 1:
        is_current = (info.get("calibrated_on") or {}).get("labelled", True)
        where = "on those" if is_current else "on earlier images, as those have no labels"
        yield (
            "Accuracy",
            f"{info['accuracy']:.1%} {where}; expect less from another camera, place or season",
        )
        if latest := info.get("latest_days"):
            yield (
                "Latest days",
                f"{latest['accuracy']:.1%} accuracy and {latest['false_alarm_rate']:.0%} false "
                f"alarms on the {latest['images']:,} images of the latest "
                f"{counted(latest['days'], 'day')}, when fitted on the earlier days alone",
            )
        yield "Confidence", f"is off by {info['ece'] * 100:.1f} points on average (ECE)"


def _promises(info: Info) -> Rows:
    rate = f"{info['false_alarm'] * 100:g}%"
    promise = f"about {rate}" if info["approximate"] else f"on average at most {rate}"
    if info["confidence"] is not None and not info["approximate"]:
        promise = f"with {info['confidence']:.0%} confidence, at most {rate}"
    yield "False alarms", f"{promise} of known images will be called unknown"
    if isinstance(info["threshold"], dict):
        threshold = ", ".join(f"{name} {value:.4g}" for name, value in info["threshold"].items())
    else:
        threshold = f"{info['threshold']:.4g}"
    yield "Threshold", f"unknown is a score above {threshold}"
    if bound := info["error_bound"]:
        most, confidence = bound["max_error"] * 100, bound["confidence"]
        yield "Wrong answers", f"at most {most:g}%, with {confidence:.0%} confidence"
        yield "Unsure", f"about {bound['unsure_share']:.0%} of known images will go to a person"
    if sets := info["label_sets"]:
        yield "Label sets", f"hold the true class for {sets['coverage'] * 100:g}% of known images"


def _forecast(info: Info) -> Rows:
    if "expected_caught" not in info:
        return
    if (caught := info["expected_caught"]) is None:
        yield "New kinds", "no forecast: that takes three classes, with a few images of each"
        return
    yield "New kinds", f"expect about {caught:.0%} of a new kind like these classes to be caught"
    if caught < _POOR_CATCH:
        yield "", "That is poor: most of it would get a known class's name. See `demur audit`."
    if (each := info["images"]["fit"] / len(info["classes"])) < _ENOUGH_A_CLASS:
        yield (
            "",
            f"{each:.0f} images a class are too few to rely on; give {_ENOUGH_A_CLASS} or more.",
        )


def _speed(info: Info) -> Rows:
    if "speed" not in info:
        return
    chosen, usual = info["speed"], info["at_any_speed"]
    yield "Speed", f"about {chosen['images_a_second']:.0f} images a second, where it was trained"
    if chosen.items() >= usual.items():
        yield "Its cost", "none: this is also the choice at any speed"
        return
    if "accuracy" not in chosen:
        size = f"{usual['width']} x {usual['height']}"
        yield "Its cost", f"a flaw must be larger than at {size}; `demur audit` says how large"
        return
    cost = f"accuracy {chosen['accuracy']:.0%} against {usual['accuracy']:.0%}"
    if chosen["caught"] is not None and usual["caught"] is not None:
        cost = f"catches {chosen['caught']:.0%} of a new kind against {usual['caught']:.0%}, {cost}"
    yield "Its cost", f"{cost}, in a trial beside {' and '.join(usual['backbones'])}"


def _notes(info: Info) -> Rows:
    if info["heat_maps"]:
        yield "Heat maps", "yes"
    for adjustment in info["adjustments"]:
        yield _ADJUSTMENTS.get(adjustment, ("Adjusted for", adjustment))
    if info["allowances"]:
        yield "More lenient", f"with {listing(list(info['allowances']))}, whose images score high"
    if info.get("too_few"):
        yield "Too few images", f"of {listing(info['too_few'])}, which may get more false alarms"
    if strays := info.get("strays"):
        yield (
            "Left out",
            f"{counted(strays, 'image')} far unlike the rest; `demur audit` shows them",
        )
    if info.get("near_copies"):
        yield "Near copies", f"{info['near_copies']:,} images; none was checked against its copy"
    if info.get("private") is False:
        yield "Shows", "pictures or paths of training images; `demur share` writes a copy without"
    if skipped := info["images"]["skipped"]:
        yield "Skipped", counted(skipped, "unreadable file")
    if again := info.get("calibrated_on"):
        seen = again.get("trained_on")
        left_out = f", leaving out {seen:,} that it was trained on, or copies" if seen else ""
        yield "Recalibrated", f"on {counted(again['images'], 'image')}{left_out}"
        if "caught_after" in again:
            before, after = again["caught_before"], again["caught_after"]
            yield "", f"where {before:.0%} of a new kind was caught, expect to catch {after:.0%}"

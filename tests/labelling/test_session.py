import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
from support import chequered, tiles, tinted, write_images

import demur
from demur.api.label import open_session

pytestmark = pytest.mark.usefixtures("hub")
TINTS = ("blue", "green", "red")


@pytest.fixture
def folder(tmp_path):
    """Images 0 to 59 are of three tints in turn, and 60 to 62 are chequered."""
    return write_images(tmp_path / "photos", [*tinted(20)[0], *chequered(3)])


def settled(session, view=None):
    while session.state()["busy"]:
        time.sleep(0.02)
    return session.state(view)


def shown(state):
    return [image["number"] for image in state["group"]["images"]]


@pytest.fixture
def session(folder):
    with closing(open_session(folder, folder.parent / "m.demur", recipe="fast")) as session:
        session.start()
        settled(session)
        yield session


def test_naming_the_groups_in_turn_gives_a_model_and_leaves_the_photos(session, folder):
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
    while (state := session.state("next"))["group"]:
        kind = shown(state)[0] // 20
        numbers = [number for number in shown(state) if number // 20 == kind]
        session.give(numbers, TINTS[kind % 3], refuse=kind == 3)
    assert (state["labelled"], state["refused"], state["accuracy"]) == (60, 3, 1)
    session.save()
    assert settled(session)["saved"].startswith("Saved")
    model = demur.load(session.goal.output)
    assert model.classes == list(TINTS) and model.predict(folder / "61.png")[0].unknown
    assert before == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in before}
    session.undo()
    assert session.state()["saved"] is None


def test_a_group_comes_back_when_its_label_is_undone(session):
    first = shown(session.state())
    session.give(first, "a")
    assert shown(session.state()) != first
    assert session.undo() == first == shown(session.state())
    session.pass_round()
    assert session.state()["group"]


def test_guesses_follow_the_labels_and_a_wrong_label_is_shown_until_confirmed(session):
    session.give(range(16), "blue")
    session.give([*range(20, 36), 16], "green")
    guessed = session.state("guesses", numbers=[18, 38])["group"]["images"]
    assert [image["guess"] for image in guessed] == ["blue", "green"]
    assert shown(session.state("unsure"))[0] >= 40
    assert shown(session.state("mislabelled")) == [16]
    suspects = session.state()["views"]["mislabelled"]
    session.give([16], "green")
    assert session.state()["views"]["mislabelled"] == suspects - 1
    assert session.rename("blue", "Blue") == "Blue"
    assert session.rename("green", "BLUE") == "Blue"
    assert session.state()["classes"] == [{"name": "Blue", "count": 33}]


def test_a_save_that_fails_says_why_and_labelling_goes_on(session):
    session.give([0], "blue")
    session.give([20], "green")
    session.save()
    assert "Too few images" in settled(session)["error"]
    assert session.give([1], "blue") == "blue" and not session.goal.output.exists()


def test_labelling_starts_before_all_is_read_and_survives_a_restart(folder):
    (folder / "broken.png").write_bytes(b"")
    session, go = open_session(folder, folder / "m.demur", recipe="fast"), threading.Semaphore(3)
    describe = session._describer.describe
    session._describer = replace(
        session._describer, batch_size=8, describe=lambda pixels: go.acquire() and describe(pixels)
    )
    with closing(session):
        session.start()
        try:
            while (state := session.state())["done"] < 24:
                time.sleep(0.02)
            session.give(shown(state), "first")
        finally:
            go.release(99)
        assert state["busy"] and state["time_left"] and settled(session)["unreadable"] == 1
    again = open_session(folder, folder / "m.demur", recipe="fast")
    assert again.labels.of == dict.fromkeys(shown(state), "first")


def test_a_named_fault_is_not_taught_to_a_one_class_model_as_good(tmp_path, one_class_file):
    folder = write_images(tmp_path / "new", [*tiles(10, seed=7), *tiles(10, 8, crack_at=(8, 8))])
    with closing(open_session(folder, tmp_path / "m.demur", one_class_file)) as session:
        session.start()
        assert set(shown(settled(session))) >= set(range(10, 20))
        session.give(range(10), "good")
        session.give(range(10, 20), "crack")
        session.save()
        assert settled(session)["saved"]
    taught = demur.load(tmp_path / "m.demur")
    assert taught.info()["taught"]["images"] == 10 and taught.predict(folder / "15.png")[0].unknown


def test_wrong_calls_are_refused_before_any_work(run, folder, model_file, frozen_file):
    output = folder.parent / "m.demur"
    for arguments, message in (
        ([folder / "none", "-o", output], "no folder"),
        ([folder, "-o", folder / "0.png"], "would replace"),
        ([folder, "-o", output, "--labels", output], "both"),
        ([folder, "-o", output, "--recipe", "scratch"], "frozen backbone"),
        ([folder, "-o", output, "--model", model_file], "cannot learn more"),
        ([folder, "-o", frozen_file, "--model", frozen_file], "is an input"),
        ([folder, "-o", output, "--model", frozen_file, "--recipe", "fast"], "for a new model"),
    ):
        code, _, err = run("label", *arguments)
        assert code == 2 and message in err

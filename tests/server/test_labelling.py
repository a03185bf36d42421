from contextlib import closing, contextmanager

import pytest
from serving import serving_app
from support import chequered, tinted, write_images

import demur
from demur.api.label import open_session
from demur.server.access import Access
from demur.server.labelling import create_app

pytestmark = pytest.mark.usefixtures("hub")


@contextmanager
def labelling(folder, output, start=None, access=None):
    with closing(open_session(folder, output, start)) as session:
        session.start()
        with serving_app(create_app(session, access)) as client:
            yield client


def test_the_guards(tmp_path):
    folder = write_images(tmp_path / "photos", chequered(2))
    with labelling(folder, tmp_path / "m.demur", access=Access(key="k")) as client:
        assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]
        assert client.get("/state").status_code == 401
        client.headers["Authorization"] = "Bearer k"
        own, change = client.get("/state").json()["listing"], {"images": [0], "name": "a"}
        assert client.get(f"/{own}/pictures/1").json()["picture"].startswith("data:image/")
        for status, reply in (
            (400, client.get(f"/{own}/pictures/2")),
            (400, client.get(f"/{own}/pictures/-1")),
            (422, client.get(f"/{own}/pictures/0.png")),
            (400, client.get("/state?view=other")),
            (400, client.get("/state", headers={"Host": "other.test"})),
            (403, client.post(f"/{own}/label", json=change, headers={"Origin": "http://a.test"})),
            (409, client.post("/earlier/label", json=change)),
            (400, client.post(f"/{own}/label", json={**change, "images": [0, 2]})),
            (400, client.post(f"/{own}/label", json={**change, "name": ""})),
            (413, client.post(f"/{own}/label", json={**change, "images": [0] * 600_000})),
        ):
            assert reply.status_code == status, reply.request
    assert sorted(path.name for path in folder.iterdir()) == ["0.png", "1.png"]


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        page.wait_for_function("!underWay")


def shown(page):
    return [int(tile.get_attribute("title")[:-4]) for tile in page.locator(".tile").all()]


def name_group(page, name, belongs):
    for number in shown(page):
        press(page, *([] if belongs(number) else ["Space"]), "ArrowRight")
    page.keyboard.type(name)
    press(page, "Enter")


def test_from_no_labels_to_a_taught_model_by_keys_alone(page, tmp_path):
    names, first, taught = ["blue", "green", "r<b>ed"], tmp_path / "a.demur", tmp_path / "b.demur"
    with labelling(write_images(tmp_path / "photos", tinted(20)[0]), first) as client:
        page.goto(str(client.base_url))
        page.wait_for_function("state && !state.busy")
        page.wait_for_selector(".tile img[src]")
        stray = shown(page)[1]
        name_group(page, "wrong", lambda number: number != stray)
        assert shown(page) == [stray]
        press(page, "Control+z", ".")
        assert "0 of 60" in page.inner_text("#figures")
        while numbers := shown(page):
            kind = numbers[0] // 20
            name_group(page, names[kind], lambda number, kind=kind: number // 20 == kind)
        assert "accuracy 100%" in page.inner_text("#figures") and not page.locator("b").count()
        press(page, "Control+s")
        page.wait_for_selector("#saved:has-text('Saved')")
    assert demur.load(first).classes == names

    new = [*tinted(10, seed=3)[0], *chequered(20, seed=4)]
    with labelling(write_images(tmp_path / "month", new), taught, first) as client:
        page.goto(str(client.base_url))
        page.wait_for_selector("#title:has-text('New kind 1')")
        assert "Something has changed" in page.inner_text("#verdict")
        name_group(page, "board", lambda number: number >= 30)
        press(page, "[", "[", "[")
        assert page.inner_text("#title").startswith("Taken for")
        press(page, "Enter", "*", "Space", "-")
        assert "1 to refuse" in page.inner_text("#figures")
        press(page, "Control+z", "Control+s")
        page.wait_for_selector("#saved:has-text('Saved')")
    assert demur.load(taught).predict(chequered(1, seed=9))[0].best_guess == "board"


@pytest.mark.parametrize("button", ["#classes button", "#refuse"])
def test_a_double_click_labels_one_group(page, tmp_path, button):
    with labelling(write_images(tmp_path / "p", tinted(20)[0]), tmp_path / "m.demur") as client:
        page.goto(str(client.base_url))
        page.wait_for_function("state && !state.busy")
        name_group(page, "first", lambda _: True)
        expected = page.evaluate("state.labelled") + len(shown(page))
        page.locator(button).first.hover()
        for count in (1, 2):
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            page.wait_for_function("!underWay")
            page.locator(button).first.hover()
        assert shown(page) and page.evaluate("state.labelled + state.refused") == expected


def test_an_old_tab_cannot_label_other_images_of_the_same_names(tmp_path):
    with labelling(write_images(tmp_path / "card", chequered(2)), tmp_path / "m.demur") as client:
        earlier = client.get("/state").json()["listing"]
    with labelling(
        write_images(tmp_path / "card", tinted(1, 2)[0]), tmp_path / "m.demur"
    ) as client:
        assert (
            client.post(f"/{earlier}/label", json={"images": [0], "name": "a"}).status_code == 409
        )

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from support import chequered, encoded, photo, tinted

from demur.server.app import create_app
from demur.server.limits import Limits

IMAGES = [encoded(image) for image in (*tinted(8, seed=3)[0], *chequered(8))]


@contextmanager
def serving(model, **limits):
    server = uvicorn.Server(
        uvicorn.Config(create_app(model, Limits(**limits)), log_level="critical")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def post(client, *contents):
    return client.post(
        "/predict", files=[("files", (f"{i}.png", c)) for i, c in enumerate(contents)]
    )


def hold(model, monkeypatch):
    """Make the model wait for the returned event, and record its batch sizes."""
    go, sizes, answer = threading.Event(), [], model.answer

    def held(batch, judge):
        go.wait(60)
        sizes.append(len(batch.paths))
        return answer(batch, judge)

    monkeypatch.setattr(model, "answer", held)
    return go, sizes


def wait_until_queued(client, count):
    for _ in range(2000):
        if client.get("/health").json()["queued"] == count:
            return
        time.sleep(0.01)
    pytest.fail(f"never had {count} images queued")


def test_concurrent_requests_are_batched_and_answered_as_predict_does(model, monkeypatch):
    expected = model.predict(IMAGES)
    go, sizes = hold(model, monkeypatch)
    with serving(model) as client, ThreadPoolExecutor(32) as clients:
        replies = clients.map(lambda image: post(client, image), IMAGES)
        wait_until_queued(client, 32)
        go.set()
        rows = [reply.json()["predictions"][0] for reply in replies]
    for row, alone in zip(rows, expected, strict=True):
        assert row == pytest.approx({**alone.as_dict(), "path": "0.png"}, abs=0.01)
    assert sum(sizes) == 32 and max(sizes) > 4


def test_a_bad_image_does_not_fail_the_others(model):
    with serving(model) as client:
        rows = post(client, IMAGES[0], b"<html>", IMAGES[-1]).json()["predictions"]
        assert client.post("/predict").status_code == 422
        assert "413" in client.get("/openapi.json").json()["paths"]["/predict"]["post"]["responses"]
    assert [(row["best_guess"] == "blue", bool(row["error"])) for row in rows[:2]] == [
        (1, 0),
        (0, 1),
    ]
    assert rows[2]["unknown"]


def test_limits_give_413(model):
    head = b'--x\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n'
    undeclared = {
        "content": iter([head, bytes(30_000)]),
        "headers": {"content-type": "multipart/form-data; boundary=x"},
    }
    with serving(model, body_bytes=20_000, pixels=1000, queue=3) as client:
        assert post(client, bytes(30_000)).status_code == 413
        assert client.post("/predict", **undeclared).status_code == 413
        assert "megapixels" in post(client, encoded(photo())).json()["detail"]
        assert post(client, *IMAGES[:4]).status_code == 413
        assert post(client, *IMAGES[:3]).status_code == 200


def test_a_full_queue_gives_503_and_recovers(model, monkeypatch):
    go, _ = hold(model, monkeypatch)
    with serving(model, queue=2) as client, ThreadPoolExecutor(1) as other:
        first = other.submit(post, client, *IMAGES[:2])
        wait_until_queued(client, 2)
        refused = post(client, IMAGES[0])
        go.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert first.result().status_code == post(client, IMAGES[0]).status_code == 200


def test_the_page_takes_chosen_and_dropped_files(model, page):
    with serving(model) as client:
        page.goto(str(client.base_url))
        files = [{"name": "<b>x.png", "mimeType": "image/png", "buffer": IMAGES[-1]}]
        page.set_input_files("input", files)
        assert "<b>x.png" in page.wait_for_selector("figure.unknown").inner_text()
        transfer = page.evaluate_handle(
            "() => { const t = new DataTransfer(); t.items.add(new File([], 'e.jpg')); return t; }"
        )
        page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})
        assert "the file is empty" in page.wait_for_selector("figure.error").inner_text()
        assert page.locator("b").count() == 0

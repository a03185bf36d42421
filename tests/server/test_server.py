import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import post, serving
from support import chequered, encoded, photo, tinted

import demur
from demur.images.decode import Preprocess
from demur.server import decoders, run
from demur.server.access import Access
from demur.server.limits import Limits

IMAGES = [encoded(image) for image in (*tinted(8, seed=3)[0], *chequered(8))]


def hold(model, monkeypatch):
    """Make the model wait for the returned event, and record its batch sizes."""
    go, sizes, decider = threading.Event(), [], model._decider

    def held(*arguments, **keywords):
        def decide(pixels):
            go.wait(60)
            sizes.append(len(pixels))
            return decider(*arguments, **keywords)(pixels)

        return decide

    monkeypatch.setattr(model, "_decider", held)
    return go, sizes


def wait_until_queued(client, count, field="queued"):
    for _ in range(2000):
        if client.get("/health").json()[field] == count:
            return
        time.sleep(0.01)
    pytest.fail(f"never had {count} {field}")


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


def test_the_model_has_run_before_the_first_request(model, monkeypatch):
    go, sizes = hold(model, monkeypatch)
    go.set()
    before_serving = []

    def serve(server, sockets):
        before_serving.extend(sizes)
        sockets[0].close()

    monkeypatch.setattr(run.Server, "run", serve)
    run.run(model, Access(), 0, Limits())
    assert before_serving == [1]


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


def started(client, body=b"", length=100_000):
    """A connection that has sent this much of a request."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)
    connection.sendall(
        b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n"
        b"Content-Type: multipart/form-data; boundary=x\r\n\r\n%s" % (length, body)
    )
    return connection


PART = b'--x\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n'


def test_a_stalled_or_trickling_upload_gets_408(model):
    with serving(model, upload_seconds=0.3) as client:
        with started(client) as stalled:
            assert b" 408 " in stalled.recv(100)
        with started(client, PART) as trickling:
            for _ in range(200):
                if select.select([trickling], [], [], 0.05)[0]:
                    break
                trickling.send(b"a")
            else:
                pytest.fail("a byte now and then kept the upload alive")
        wait_until_queued(client, 0, "requests")


@pytest.mark.parametrize("earlier", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_late_headers_close_the_connection(model, monkeypatch, earlier):
    monkeypatch.setattr(run, "SECONDS_FOR_HEADERS", 0.5)
    with (
        serving(model) as client,
        socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection,
    ):
        connection.sendall(earlier)
        reply = connection.recv(1) if earlier else b""
        connection.sendall(b"POST /predict HTTP/1.1\r\nHo")
        reply += b"".join(iter(lambda: connection.recv(1000), b""))
    assert reply.count(b" 200 ") == bool(earlier)


def test_a_slow_answer_is_not_taken_for_late_headers(model, monkeypatch):
    monkeypatch.setattr(run, "SECONDS_FOR_HEADERS", 0.5)
    go, _ = hold(model, monkeypatch)
    with serving(model) as client:
        threading.Timer(1, go.set).start()
        assert post(client, IMAGES[0]).status_code == 200


def test_stalled_uploads_give_way_to_others_and_to_a_shutdown(model):
    with ExitStack() as open_until_the_end, serving(model, queue=2, upload_seconds=600) as client:
        for _ in range(2):
            open_until_the_end.enter_context(started(client))
        wait_until_queued(client, 2, "requests")
        assert client.get("/health").json()["status"] == "busy"
        for _ in range(100):
            if (reply := post(client, IMAGES[0])).status_code != 503:
                break
            time.sleep(0.1)
        assert reply.status_code == 200


def test_the_work_of_a_client_that_left_is_dropped(model, monkeypatch):
    go, sizes = hold(model, monkeypatch)
    monkeypatch.setattr(type(model), "_batch_size", 1)
    body = b"".join(PART + image + b"\r\n" for image in IMAGES) + b"--x--\r\n"
    with serving(model) as client:
        with started(client, body, len(body)):
            wait_until_queued(client, len(IMAGES))
        wait_until_queued(client, 0)
        go.set()
        assert post(client, IMAGES[0]).status_code == 200
    assert sum(sizes) <= 2


def test_large_images_are_decoded_in_turn(model, monkeypatch):
    threads, prepare = set(), Preprocess.__call__

    def slowly(self, source):
        threads.add(threading.get_ident())
        time.sleep(0.02)
        return prepare(self, source)

    monkeypatch.setattr(decoders, "MOST_PIXELS_SIDE_BY_SIDE", 100)
    monkeypatch.setattr(Preprocess, "__call__", slowly)
    with serving(model) as client:
        assert post(client, *IMAGES[:6]).status_code == 200
    assert len(threads) == 1


def test_a_queue_may_hold_more_than_a_thousand(model):
    with serving(model, queue=1100) as client:
        assert len(post(client, *[b""] * 1100).json()["predictions"]) == 1100
        assert post(client, *[b""] * 1101).status_code == 413


def test_rows_hold_what_the_model_gives_and_pictures_on_request(careful_file):
    careful = demur.load(careful_file)
    with serving(careful) as client:
        row, bad = post(client, IMAGES[0], b"").json()["predictions"]
        files = {"files": encoded(photo(), "TIFF")}
        (shown,) = client.post("/predict?pictures=true", files=files).json()["predictions"]
    assert list(row) == list(bad) == list(careful.predict(IMAGES[0])[0].as_dict())
    assert list(row)[8:] == ["unsure", "label_set"]
    assert shown["picture"].startswith("data:image/jpeg")


def test_health_and_metrics_report_drift(model):
    with serving(model) as client:
        post(client, *IMAGES[:24], b"")
        assert client.get("/health").json()["drift"] is False
        rows = post(client, *IMAGES[24:] * 3).json()["predictions"]
        health, text = client.get("/health").json(), client.get("/metrics").text
    families = text_string_to_metric_families(text)
    found = {(s.name, *s.labels.values()): s.value for one in families for s in one.samples}
    assert all(row["unknown"] for row in rows) and health["drift"] is True
    assert found["demur_drift",] == found["demur_images_total", "unreadable"] == 1
    assert health["unknown_rate"] == found["demur_images_total", "unknown"] / 48 >= 0.5


def test_metrics_list_every_class_from_the_start_in_the_format_asked_for(model):
    with serving(model) as client:
        plain = client.get("/metrics")
        open_metrics = client.get("/metrics", headers={"Accept": "application/openmetrics-text"})
        assert client.head("/health").status_code == 200
    assert all(f'demur_named_total{{label="{name}"}} 0.0' in plain.text for name in model.classes)
    assert plain.headers["content-type"].startswith("text/plain")
    assert open_metrics.text.endswith("# EOF\n")


def test_an_upload_needs_no_file_name(model):
    large = IMAGES[-1] + bytes(2_000_000)  # above Starlette's limit for a part that is text
    files = [
        ("files", (None, IMAGES[0])),
        ("files", ("b.png", IMAGES[9])),
        ("files", (None, large)),
    ]
    with serving(model) as client:
        rows = client.post("/predict", files=files).json()["predictions"]
        misplaced = client.post("/predict", files={"file": (None, IMAGES[0])})
    expected = model.predict([IMAGES[0], IMAGES[9], IMAGES[-1]])
    assert [row["path"] for row in rows] == ["input 0", "b.png", "input 2"]
    assert [row["score"] for row in rows] == pytest.approx([r.score for r in expected], abs=0.01)
    assert misplaced.status_code == 422 and "'files'" in misplaced.json()["detail"]

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from demur import DemurError
from demur.server.access import Access, guard


@pytest.fixture(autouse=True)
def no_key_from_outside(monkeypatch):
    monkeypatch.delenv("DEMUR_KEY", raising=False)


def status(access, route="/work", host="127.0.0.1:8000", **headers):
    """Of a request that is handed straight to the app, over no socket."""
    app = Starlette(routes=[Route("/{any:path}", lambda request: PlainTextResponse("ok"))])
    guard(app, access, public=["/"])
    return TestClient(app).get(route, headers={"host": host, **headers}).status_code


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:9000", "localhost", "[::1]:8000"])
def test_loopback_answers_to_its_own_names_and_pages(host):
    assert (
        status(Access(), host=host) == status(Access(), host=host, origin=f"http://{host}") == 200
    )


@pytest.mark.parametrize("host", ["shop.example", "localhost.example:8000", "127.0.0.1.example"])
@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2", "localhost", "::1"])
def test_loopback_refuses_any_other_name(address, host):
    assert status(Access.of(address), "/", host, origin=f"http://{host}") == 400


@pytest.mark.parametrize("origin", ["https://shop.example", "null", "", "http://localhost:3000"])
@pytest.mark.parametrize("access", [Access(), Access("0.0.0.0")])
def test_a_page_of_another_site_is_refused(access, origin):
    assert status(access, origin=origin) == 403


def test_a_proxy_is_named():
    access = Access.of("127.0.0.1", allowed_hosts=["Line.example"])
    assert status(access, host="line.example", origin="https://line.example") == 200
    assert status(access, origin="https://line.example:8443") == 200
    assert status(access, host="shop.example") == 400
    with pytest.raises(DemurError, match="no port"):
        Access.of("127.0.0.1", allowed_hosts=["https://line.example"])


def test_the_key_opens_all_but_the_public_routes_which_need_none():
    access = Access("0.0.0.0", "s3cret")
    for wrong in ("", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é".encode("latin-1")):
        assert status(access, authorization=wrong) == 401
    assert status(access, host="box:8000", authorization="bearer s3cret") == 200
    assert (status(access, "/"), status(access)) == (200, 401)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "", "192.0.2.7"])
def test_another_address_needs_a_key_or_the_flag(address, monkeypatch):
    monkeypatch.setenv("DEMUR_KEY", "")
    with pytest.raises(DemurError, match=r"--key-file.*DEMUR_KEY.*--no-key"):
        Access.of(address)
    assert Access.of(address, no_key=True).key is None
    monkeypatch.setenv("DEMUR_KEY", "s3cret")
    assert Access.of(address).key == "s3cret"
    with pytest.raises(DemurError, match="contradicts"):
        Access.of(address, no_key=True)


def test_a_key_file_holds_one_word(tmp_path):
    file = tmp_path / "key"
    with pytest.raises(DemurError, match="Cannot read the key"):
        Access.of("0.0.0.0", file)
    file.write_text("s3cret\r\n", "utf-8-sig")
    assert Access.of("0.0.0.0", file).key == "s3cret"
    for content in ("\n", "two words"):
        file.write_text(content)
        with pytest.raises(DemurError, match="the key alone"):
            Access.of("0.0.0.0", file)


def test_the_command_stops_before_it_opens_the_model(run):
    code, _, err = run("serve", "absent.demur", "--host", "0.0.0.0")
    assert code == 2 and "--no-key" in err

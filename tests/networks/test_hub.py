"""Downloads, with the hub's client replaced, so that nothing is sent."""

import errno
import json
import ssl
from types import SimpleNamespace

import httpx
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save

from demur import DemurError
from demur.networks.backbones import hub, pretrained


@pytest.fixture
def online(monkeypatch, tmp_path):
    monkeypatch.delenv("DEMUR_OFFLINE")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return lambda download: monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def answered(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (OSError(errno.ENOSPC, "No space"), "disk is full"),
        (httpx.ProxyError("no"), "HTTPS_PROXY"),
        (ssl.SSLCertVerificationError(), "certificate"),
        (answered(429), "limits your requests"),
        (answered(503), "out of service"),
        (httpx.ConnectError("no route"), r"connection failed \(no route"),
    ],
)
def test_each_cause_has_its_message_after_one_pinned_request(online, fault, cause):
    asked = []

    def download(repository, file, revision):
        asked.append((repository, len(revision)))
        raise FileNotFoundError("cannot locate the file") from fault

    online(download)
    with pytest.raises(DemurError, match=cause):
        pretrained.find("dinov2-small", True)
    assert asked == [("facebook/dinov2-small", 40)]


def test_demur_offline_stops_the_download(online, monkeypatch):
    online(lambda *_, **__: pytest.fail("downloaded"))
    monkeypatch.setenv("DEMUR_OFFLINE", "1")
    with pytest.raises(DemurError, match="DEMUR_OFFLINE is set"):
        pretrained.find("dinov2-small", True)


def test_only_the_image_side_is_downloaded_and_only_once(online, monkeypatch, tmp_path):
    wanted = {"vision_model.a": torch.rand(300), "vision_model.b": torch.rand(7, 9)}
    whole, sent = save({"text_model.a": torch.rand(10_000), **wanted}), []
    folder = tmp_path / "models--a--b/snapshots" / ("0" * 40)

    def download(repository, file, revision):
        folder.mkdir(parents=True)
        (folder / file).write_text("{}")
        return folder / file

    def get(url, headers, timeout):
        start, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        sent.append(whole[start : last + 1])
        return SimpleNamespace(status_code=206, content=sent[-1], raise_for_status=lambda: None)

    online(download)
    monkeypatch.setattr(huggingface_hub, "get_session", lambda: SimpleNamespace(get=get))
    monkeypatch.setattr(hub, "_PIECE_BYTES", 500)
    monkeypatch.setattr(hub, "_HEADER_BYTES", 500)
    for _ in range(2):
        assert hub.fetch(hub.Repository("a/b", "0" * 40, "vision_model.")) == folder
    torch.testing.assert_close(load_file(hub.weights_in(folder)), wanted, rtol=0, atol=0)
    assert sum(map(len, sent)) == 500 + 4 * 363


def test_a_saved_dinov2_classifier_gives_its_backbone(tmp_path):
    import transformers

    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14)
    theirs = transformers.Dinov2ForImageClassification(config)
    theirs.save_pretrained(tmp_path)
    ours, _ = pretrained.find(str(tmp_path), True).create(28, 28)
    assert torch.equal(ours.cls_token, theirs.dinov2.embeddings.cls_token)


def test_the_licence_is_the_publishers(tmp_path, weights):
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"license": "mine"}}))
    names = ["siglip2-base", "convnextv2_tiny.fcmae", str(tmp_path), str(weights), "custom"]
    expected = ["apache-2.0", "cc-by-nc-4.0", "mine", None, None]
    assert [pretrained.licence_of(name) for name in names] == expected

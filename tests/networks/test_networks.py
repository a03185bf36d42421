import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from demur import DemurError
from demur.base.errors import UnavailableError
from demur.networks.backbones import pretrained
from demur.networks.heads import CosineHead
from demur.networks.network import BACKBONES, Network, NetworkSpec

WITH_PATCHES = ("class:-4", "class:-3", "class:-2", "class:-1", "patches:-5")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet18-cifar", 11_173_962),
        ("resnet34-cifar", 21_282_122),
        ("wrn-28-10", 36_479_194),
        ("densenet-bc-100", 769_162),
    ],
)
def test_sizes_are_the_published_ones(name, parameters):
    with torch.device("meta"):
        network = Network(NetworkSpec(name, 10, (32, 32)))
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters


def test_the_shallow_network_costs_059_gmac():
    with FlopCounterMode(display=False) as counter:
        Network(NetworkSpec("shallow", 10, (32, 32))).eval()(torch.zeros(1, 3, 32, 32))
    assert counter.get_total_flops() / 2e9 == pytest.approx(0.59, abs=0.006)


@pytest.mark.parametrize("name", BACKBONES)
def test_every_backbone_takes_odd_sizes_and_keeps_images_apart(name):
    network = Network(NetworkSpec(name, 4, (17, 23), width=0.1)).eval()
    images = torch.rand(3, 3, 17, 23)
    assert torch.allclose(network(images).logits[1:2], network(images[1:2]).logits, atol=1e-5)


@pytest.mark.parametrize(("divides", "scale"), [(False, torch.e), (True, 1 + 1 / torch.e)])
def test_cosine_heads_by_hand(divides, scale):
    head = CosineHead(2, 2, divides).eval().requires_grad_(False)
    head.class_weights.copy_(torch.tensor([[2.0, 0], [0, 5]]))
    head.scale[0].weight.zero_(), head.scale[0].bias.fill_(1)
    assert head(torch.tensor([[3.0, 4]]))[0].tolist() == pytest.approx(
        [0.6 * scale, 0.8 * scale], 1e-4
    )


@pytest.mark.parametrize("family", ["Dinov2", "Dinov2WithRegisters", "SiglipVision"])
def test_published_weights_give_the_features_of_transformers(tmp_path, family):
    import transformers

    dinov2 = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
    settings, side = ({"image_size": 32}, 32) if family == "SiglipVision" else (dinov2, 56)
    config = getattr(transformers, f"{family}Config")(**settings)
    theirs = getattr(transformers, f"{family}Model")(config).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    source = pretrained.find(str(tmp_path), pretrained=True)
    ours = Network.from_timm(source, NetworkSpec("", 2, (side, side))).eval()
    images = torch.rand(2, 3, side, side)
    with torch.no_grad():
        expected = theirs(ours.normalised(images)).pooler_output
        assert torch.allclose(ours(images).features, expected, atol=1e-3)
    assert source.side == (32 if family == "SiglipVision" else 224)


def test_missing_weights_say_what_to_do():
    with pytest.raises(UnavailableError, match=r"facebook/dinov2-small.*backbone=FOLDER"):
        pretrained.find("dinov2-small", pretrained=True)
    with pytest.raises(DemurError, match="Did you mean 'resnet18'"):
        pretrained.find("resnt18", pretrained=True)


def test_a_readout_holds_timms_own_tokens(weights):
    network = Network.from_timm(pretrained.find(str(weights), True), NetworkSpec("", 2, (32, 32)))
    images = torch.rand(2, 3, 32, 32)
    tokens = network.backbone.model.forward_intermediates(
        images, return_prefix_tokens=True, norm=True, output_fmt="NLC", intermediates_only=True
    )
    expected = [prefix[:, 0] for _, prefix in tokens[-4:]] + [tokens[-5][0].mean(1)]
    expected = torch.cat([part / part.norm(dim=1, keepdim=True) for part in expected], dim=1)
    assert torch.allclose(network.variant(WITH_PATCHES, 2).backbone(images), expected, atol=1e-5)


def test_a_folder_that_timm_saved_and_timms_own_cache_are_read(tmp_path, monkeypatch):
    import huggingface_hub
    import timm
    from timm.models._hub import save_for_hf

    theirs, images = (
        timm.create_model("test_resnet", num_classes=5).eval(),
        torch.rand(2, 3, 32, 32),
    )
    save_for_hf(
        theirs, tmp_path, model_args={"in_chans": 3, "num_classes": 5}, safe_serialization=True
    )
    sources = [pretrained.find(str(tmp_path), True)]
    cached = {"model.safetensors": str(tmp_path / "model.safetensors")}
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, file: cached.get(file))
    sources.append(pretrained.find("test_resnet", True))
    expected = theirs.forward_head(theirs.forward_features(images), pre_logits=True)
    for source in sources:
        ours = Network.from_timm(source, NetworkSpec("", 2, (32, 32))).eval()
        assert torch.allclose(ours.backbone(images), expected, atol=1e-5)

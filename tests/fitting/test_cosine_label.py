import pytest
import timm
import torch
from safetensors.torch import load_file
from torch.nn.functional import cosine_similarity, interpolate

from demur import PuzzleShuffle
from demur.base.options import TrainOptions
from demur.fitting.trained.cosine_label import feature_similarity
from demur.networks.network import Network


def similarity_of(weights, **options):
    chosen = TrainOptions(puzzle_label="cosine", similarity_backbone=str(weights), **options)
    return feature_similarity(chosen, torch.device("cpu"))


@pytest.fixture
def shapes_seen(monkeypatch):
    seen, forward = [], Network.forward
    monkeypatch.setattr(
        Network, "forward", lambda self, batch: seen.append(batch.shape) or forward(self, batch)
    )
    return seen


def test_it_is_the_cosine_of_timms_own_features(weights):
    arguments = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 5, "num_heads": 2}
    reference = timm.create_model("vit_tiny_patch16_224", **arguments).eval()
    reference.load_state_dict(load_file(weights / "model.safetensors"))

    def features(images):
        enlarged = interpolate(images, (32, 32), mode="bilinear")
        return reference.forward_head(reference.forward_features((enlarged - 0.5) / 0.25), True)

    original = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    other = torch.stack([original[0], 1 - original[1], original[2], original[3] / 4])
    with torch.no_grad():
        expected = cosine_similarity(features(original), features(other))
        found = similarity_of(weights)(original, other)
    assert expected[3] < 0.99
    assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(("size", "side"), [(None, 32), (48, 48)])
def test_only_shuffled_images_pass_its_network(weights, shapes_seen, size, side):
    similarity, images = similarity_of(weights, similarity_size=size), torch.rand(16, 3, 16, 16)
    torch.manual_seed(0)
    with torch.no_grad():
        shuffled, _ = PuzzleShuffle(3, 0.5, [4], similarity)(images, torch.zeros(16).long())
        assert similarity(images, images).tolist() == [1] * 16
    count = int((shuffled != images).flatten(1).any(dim=1).sum())
    assert 0 < count < 16
    assert shapes_seen[-1] == (2 * count, 3, side, side)

"""Networks that `wrap` could misread without a sign."""

import numpy as np
import pytest
import torch
from support import tinted
from torch import nn

import demur
from demur import DemurError

DATA, HELD = tinted(40, 2), tinted(20, 2, seed=1)


class Tints(nn.Module):
    """Names the two tints by which mean colour is nearer. `change` acts on its maps."""

    def __init__(self, change=lambda maps: maps, outputs=2):
        super().__init__()
        self.change, self.maps, self.head = change, nn.Identity(), nn.Linear(3, outputs)
        means = (
            torch.tensor(np.stack([DATA[0][DATA[1] == k].mean((0, 1, 2)) for k in (0, 1)])) / 255
        )
        weight, bias = 20 * means, -10 * means.square().sum(1)
        self.head.weight.data = (weight if outputs == 2 else weight.diff(dim=0)).float()
        self.head.bias.data = (bias if outputs == 2 else bias.diff()).float()

    def forward(self, images):
        return self.head(self.maps(self.change(images).permute(0, 2, 3, 1)).mean(dim=(1, 2)))


def wrap(network, **options):
    return demur.wrap(network, DATA, held_out=HELD, **options)


def test_a_lone_probability_is_told_from_a_lone_logit():
    class Averaged(Tints):
        def forward(self, images):
            logit = super().forward(images)
            return (logit.sigmoid() + (2 * logit).sigmoid()) / 2

    for network in (Averaged(outputs=1), Tints(outputs=1)):
        assert (wrap(network).predict_proba(HELD[0]).argmax(1) == HELD[1]).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda maps: nn.functional.dropout(maps, 0.5),
        nn.BatchNorm2d(3, track_running_stats=False),
    ],
)
def test_answers_that_hang_on_chance_or_the_batch_are_refused(change):
    with pytest.raises(DemurError, match="depends on chance"):
        wrap(Tints(change), check=False)


def test_features_are_pooled_over_positions_and_come_from_the_class_head():
    class WithBoxes(Tints):
        def __init__(self):
            super().__init__()
            self.boxes = nn.Linear(16, 4)

        def forward(self, images):
            return super().forward(images), self.boxes(images[:, 0, 0])

    expected = wrap(Tints()).embed(HELD[0])
    assert expected.shape == (40, 3)
    for model in (wrap(Tints(), layer="maps"), wrap(WithBoxes())):
        assert model.embed(HELD[0]) == pytest.approx(expected, abs=1e-5)


def test_a_pooled_map_or_an_inner_layer_of_the_right_width_misleads_nothing():
    layers = nn.Conv2d(3, 12, 1), nn.AdaptiveAvgPool2d((4, 1)), nn.Flatten(), nn.Linear(48, 2)
    network = nn.Sequential(*layers, nn.Linear(2, 7), nn.Linear(7, 5), nn.AdaptiveAvgPool1d(2))
    for layer, features in (("1", 12), (None, 7)):
        assert wrap(network, layer=layer, check=False).embed(HELD[0]).shape[1] == features


def test_other_code_around_the_same_weights_is_refused(tmp_path):
    wrap(Tints()).save(path := tmp_path / "m.demur")
    assert demur.load(path, network=Tints()).classes == ["0", "1"]
    with pytest.raises(DemurError, match="other outputs"):
        demur.load(path, network=Tints(lambda maps: maps - 0.4))
    lazy = Tints()
    lazy.head = nn.LazyLinear(2)
    with pytest.raises(DemurError, match="lazy layers"):
        demur.load(path, network=lazy)


def test_a_network_for_one_size_of_batch_is_named_by_export(tmp_path):
    model = wrap(Tints(lambda maps: maps.reshape(len(maps), 3, 16, 16)))
    with pytest.raises(DemurError, match="one size of batch"):
        model.export(tmp_path / "m.onnx")

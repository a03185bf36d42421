import pytest
import timm
import torch
from support import chequered, tinted
from torch import nn

import demur
from demur import DemurError

DATA, HELD, NEW = tinted(40), tinted(15, seed=1), tinted(10, seed=2)


class Theirs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(12, 3)  # declared first, run last
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.hidden = nn.Linear(8, 12)

    def forward(self, images):
        return self.head(self.hidden(self.body(images).view(-1, 8)).relu())


def as_input(images):
    return (torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.2


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    network = Theirs()
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(30):
        optimiser.zero_grad()
        nn.functional.cross_entropy(
            network(as_input(DATA[0])), torch.from_numpy(DATA[1])
        ).backward()
        optimiser.step()
    return network


def wrapped(network, **options):
    return demur.wrap(
        network, DATA, **{"held_out": HELD, "mean": [0.5] * 3, "std": [0.2] * 3, **options}
    )


def test_it_keeps_the_networks_answers_and_adds_unknown(theirs):
    model = wrapped(theirs)
    assert model.parts.networks[0].spec.layer == "head"
    assert theirs.training and theirs.head.weight.requires_grad, "the user's network is untouched"
    expected = (theirs(as_input(NEW[0])) / model.parts.temperature).softmax(1).amax(1).tolist()
    assert [row.confidence for row in model.predict(NEW[0])] == pytest.approx(expected, abs=1e-5)
    figures = demur.evaluate(model, NEW, {"other": chequered(20)})
    assert (figures["accuracy"], figures["unknown"]["other"]["caught"]) == (1, 1)


def test_it_loads_with_its_network_and_exports(theirs, tmp_path, run):
    model, path = wrapped(theirs, layer="body", score="knn"), tmp_path / "m.demur"
    assert model.parts.detector.bank.shape == (120, 8)
    model.save(path)
    assert demur.load(path, network=Theirs()).predict(NEW[0]) == model.predict(NEW[0])
    with pytest.raises(DemurError, match="network=your_network"):
        demur.load(path)
    with pytest.raises(DemurError, match="do not fit"):
        demur.load(path, network=nn.ModuleDict({"body": nn.Linear(1, 1)}))
    assert "wrapped" in run("info", path)[1]
    assert model.export(tmp_path / "m.onnx", NEW[0])["largest_score_difference"] < 1e-4


def test_a_timm_network_loads_by_itself_unless_it_was_altered(tmp_path, capsys):
    network = timm.create_model("test_resnet", num_classes=3)
    (model := demur.wrap(network, DATA, size=32)).save(tmp_path / "m.demur")
    assert "If the network trained on them" in capsys.readouterr().err
    assert demur.load(tmp_path / "m.demur").predict(NEW[0]) == model.predict(NEW[0])
    network.act1 = nn.Tanh()
    assert demur.wrap(network, DATA, size=32).info()["backbone"] == "custom"


def test_classes_follow_the_networks_order(theirs, photos, capsys):
    assert wrapped(theirs, classes=["1", "2", "0"]).info()["accuracy"] == 0
    assert "Check classes=" in capsys.readouterr().err
    assert demur.wrap(theirs, photos).classes == ["blue", "green", "red"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layer": "hiden"}, "Did you mean 'hidden'"),
        ({"classes": ["0", "1", "2", "3"]}, "3 outputs but there are 4"),
        ({"size": 2}, "Give its size="),
        ({"std": [1]}, "three numbers"),
    ],
)
def test_a_mismatch_names_the_cause(theirs, options, cause):
    with pytest.raises(DemurError, match=cause):
        wrapped(theirs, **options)

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from support import chequered, scores_of, tinted, write_images
from torch import nn
from torch.nn.utils import parametrizations, prune

import demur
from demur import DemurError
from demur.networks.wrap.copying import own_copy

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
    assert model.state.networks[0].spec.layer == "head"
    assert theirs.training and theirs.head.weight.requires_grad, "the user's network is untouched"
    expected = (theirs(as_input(NEW[0])) / model.state.temperature).softmax(1).amax(1).tolist()
    assert [row.confidence for row in model.predict(NEW[0])] == pytest.approx(expected, abs=1e-5)
    figures = demur.evaluate(model, NEW, {"other": chequered(20)})
    assert (figures["accuracy"], figures["unknown"]["other"]["caught"]) == (1, 1)


def test_it_loads_with_its_network_and_exports(theirs, tmp_path, run):
    model, path = wrapped(theirs, layer="body", score="knn"), tmp_path / "m.demur"
    assert model.embed(NEW[0]).shape == (30, 8)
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
    (model := demur.wrap(network, DATA, size=32, unseen=True)).save(tmp_path / "m.demur")
    assert "Were its weights loaded?" in capsys.readouterr().err
    assert demur.load(tmp_path / "m.demur").predict(NEW[0]) == model.predict(NEW[0])
    network.act1 = nn.Tanh()
    assert demur.wrap(network, DATA, size=32, unseen=True).info()["backbone"] == "custom"


def test_a_class_order_that_its_answers_deny_stops_the_call(theirs, photos):
    with pytest.raises(DemurError, match=r"100% with classes=\['0', '1', '2'\]"):
        wrapped(theirs, classes=["1", "2", "0"])
    assert wrapped(theirs, classes=["1", "2", "0"], check=False).info()["accuracy"] == 0
    model = demur.wrap(theirs, photos, mean=0.5, std=0.2, unseen=True)
    assert model.classes == ["blue", "green", "red"]


def test_the_threshold_never_rests_on_images_that_it_trained_on(theirs):
    with pytest.raises(DemurError, match=r"held_out=.*unseen=True"):
        wrapped(theirs, held_out=None)
    with pytest.raises(DemurError, match="Every held-out image is a copy"):
        wrapped(theirs, held_out=DATA)
    mirrored = DATA[0][:, :, ::-1], DATA[1]
    mixed = tuple(np.concatenate(columns) for columns in zip(HELD, DATA, mirrored, strict=True))
    assert wrapped(theirs, held_out=mixed).threshold == wrapped(theirs).threshold


def test_a_network_that_gets_other_pixels_than_in_training_stops_the_call(tmp_path):
    data = greys(tmp_path, {"a": 50, "b": 120, "c": 200})
    network = by_brightness([2 * level - 255 for level in (50, 120, 200)])
    with pytest.raises(DemurError, match=r"33% .* 100% with mean="):
        demur.wrap(network, data, unseen=True)
    with pytest.raises(DemurError, match="near chance"):
        demur.wrap(network, data, unseen=True, mean=-5, std=1)
    assert demur.wrap(network, data, unseen=True, mean=0.5, std=0.5).info()["accuracy"] == 1


def test_mirrored_views_are_used_only_where_they_keep_the_class(theirs):
    images, labels = np.random.default_rng(0).integers(0, 60, (80, 16, 16), np.uint8), [0, 1] * 40
    images[0::2, :, :8] += 150
    images[1::2, :, 8:] += 150
    network = nn.Sequential(nn.Flatten(), nn.Linear(256, 2, bias=False))
    left = torch.tensor([0.1] * 8 + [-0.1] * 8).repeat(16)
    network[1].weight.data = torch.stack([left, -left])
    info = demur.wrap(network, (images, labels), unseen=True).info()
    assert (info["options"]["flips"], info["accuracy"]) == (False, 1)
    assert wrapped(theirs).info()["options"]["flips"] is True


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layer": "hiden"}, "Did you mean 'hidden'"),
        ({"classes": ["0", "1", "2", "3"]}, "3 outputs but there are 4"),
        ({"size": 2}, "Give its size="),
        ({"std": [1, 1]}, "three numbers"),
    ],
)
def test_a_mismatch_names_the_cause(theirs, options, cause):
    with pytest.raises(DemurError, match=cause):
        wrapped(theirs, **options)


class Around(nn.Module):
    """Returns what `finish` makes of the logits."""

    def __init__(self, inner, finish):
        super().__init__()
        self.inner, self.finish = inner, finish

    def forward(self, images):
        return self.finish(self.inner(images))


def changed(change):
    def apply(network):
        change(network.head)
        return network

    return apply


def compiled_body(network):
    network.body = torch.compile(network.body, backend="eager")
    return network


FORMS = {
    "DataParallel": nn.DataParallel,
    "compiled": lambda network: torch.compile(nn.DataParallel(network), backend="eager"),
    "partly compiled": compiled_body,
    "averaged": torch.optim.swa_utils.AveragedModel,
    "pruned": changed(lambda head: prune.identity(head, "weight")),
    "weight norm": changed(parametrizations.weight_norm),
    "softmax": lambda network: nn.Sequential(network, nn.Softmax(1)),
    "functional log-softmax": lambda network: Around(network, lambda z: z.log_softmax(1)),
    "sigmoid in place": lambda network: Around(network, torch.Tensor.sigmoid_),
    "second of a tuple": lambda network: Around(network, lambda z: (z.repeat(1, 2), z)),
    "dict": lambda network: Around(network, lambda z: {"probs": z.softmax(1), "logits": z}),
    "maps of one pixel": lambda network: Around(network, lambda z: z[..., None, None]),
    "squeeze": lambda network: Around(network, lambda z: z.squeeze()),
    "squeeze, softmax": lambda network: Around(network, lambda z: z.squeeze().softmax(1)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_a_network_gives_the_scores_of_its_logits(theirs, form, tmp_path):
    expected = -theirs(as_input(NEW[0])).logsumexp(1).detach().numpy()
    network = form(copy.deepcopy(theirs))
    model = wrapped(network, score="energy", flips=False)
    logits = model.state.networks[0](torch.from_numpy(NEW[0]).permute(0, 3, 1, 2) / 255).logits
    assert -logits.logsumexp(1).numpy() == pytest.approx(expected, abs=1e-4)
    rows = model.predict(NEW[0])
    assert model.embed(NEW[0][0]).shape == (1, 12)
    model.save(tmp_path / "m.demur")
    loaded = demur.load(tmp_path / "m.demur", network=own_copy(network))
    assert scores_of(loaded.predict(NEW[0])) == pytest.approx(scores_of(rows), abs=1e-4)


def test_probabilities_alone_take_no_score_that_needs_logits(theirs):
    network = Around(theirs, lambda z: (z / 3).softmax(1))
    assert wrapped(network).info()["accuracy"] == 1
    with pytest.raises(DemurError, match="energy is always 0"):
        wrapped(network, score="energy-knn")


def test_a_network_still_wrapped_for_several_processes(theirs):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model = wrapped(nn.parallel.DistributedDataParallel(copy.deepcopy(theirs)))
    finally:
        torch.distributed.destroy_process_group()
    assert scores_of(model.predict(NEW[0])) == pytest.approx(
        scores_of(wrapped(theirs).predict(NEW[0]))
    )


def by_brightness(levels):
    """For grey images. Output k is highest where the image's mean is levels[k]."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, len(levels)))
    centres = torch.tensor(levels) / 255
    network[1].weight.data = (500 * 2 * centres / 64)[:, None].repeat(1, 64)
    network[1].bias.data = -500 * centres**2
    return network


def greys(folder, levels):
    random = np.random.default_rng(0)
    for name, level in levels.items():
        write_images(folder / name, random.integers(level, level + 4, (25, 8, 8), np.uint8))
    return folder


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_a_grey_network_with_one_output(tmp_path, ending):
    network = nn.Sequential(*by_brightness([200]), ending)
    network[1].weight.data.fill_(10 / 64)
    network[1].bias.data.fill_(-5)
    model = demur.wrap(
        network, greys(tmp_path, {"bad": 50, "good": 200}), mean=0, std=1, unseen=True
    )
    logit = 10 * 150 / 255 - 5
    (row,) = model.predict(np.full((8, 8), 150, np.uint8))
    assert row.best_guess == "good"
    assert row.confidence == pytest.approx(1 / (1 + np.exp(-logit / model.state.temperature)), 1e-3)


def test_the_networks_own_names_are_taken(tmp_path, capsys):
    network, data = by_brightness([200, 50, 120]), greys(tmp_path, {"a": 50, "b": 120, "c": 200})
    with pytest.raises(DemurError, match=r"100% with classes=\['c', 'a', 'b'\]"):
        demur.wrap(network, data, unseen=True)
    network.config = SimpleNamespace(id2label={2: "b", 0: "c", 1: "a"})
    assert demur.wrap(network, data, unseen=True).classes == ["c", "a", "b"]
    network = by_brightness([50, 120, 200])
    network.class_to_idx = {"x": 0, "y": 1, "z": 2}
    assert demur.wrap(network, data, unseen=True).classes == ["a", "b", "c"]
    assert "class_to_idx ('x', 'y', 'z') does not name" in capsys.readouterr().err


@pytest.mark.parametrize("order", [["1", "2", "10"], ["1", "10", "2"]])
def test_numbered_classes_take_the_order_that_fits(tmp_path, order):
    data = greys(tmp_path, dict(zip(order, [50, 120, 200], strict=True)))
    model = demur.wrap(by_brightness([50, 120, 200]), data, unseen=True)
    assert (model.classes, model.info()["accuracy"]) == (order, 1)


def test_deep_images_reach_it_on_the_scale_given(theirs):
    deep = (DATA[0].astype(np.uint16) * 4, DATA[1])
    with pytest.raises(DemurError, match="Give levels="):
        demur.wrap(theirs, deep, mean=0.5, std=0.2, unseen=True)
    model = demur.wrap(theirs, deep, mean=0.5, std=0.2, levels=(0, 1020), unseen=True)
    assert np.array_equal(model.state.preprocess(deep[0][0]), DATA[0][0])


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (torch.jit.ScriptModule, "inside a TorchScript"),
        (lambda: nn.Conv2d(5, 3, 16), "takes 5 channels"),
        (lambda: Around(Theirs(), lambda z: {"a": z, "b": -z}), "dict in which"),
        (lambda: nn.Conv2d(3, 3, 3), r"not the shape \(5, 3, 14, 14\)"),
        (lambda: nn.Bilinear(1, 1, 1), "nothing else"),
    ],
)
def test_a_network_that_cannot_be_used_is_refused_by_name(network, cause):
    with pytest.raises(DemurError, match=cause):
        wrapped(network())


@pytest.mark.parametrize("size", [np.int64(12), np.array([12, 12])])
def test_a_size_out_of_numpy(theirs, size, tmp_path):
    wrapped(theirs, size=size).save(tmp_path / "m.demur")
    loaded = demur.load(tmp_path / "m.demur", network=theirs)
    assert loaded.predict(NEW[0]) == wrapped(theirs, size=12).predict(NEW[0])

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import adjusted_rand_score
from support import TINY, write_images

import demur
from demur.base.options import TrainOptions
from demur.features import near_duplicates, neighbours
from demur.fitting.run import prepared
from demur.fitting.scenes import scenes_in
from demur.networks.backbones.timm_backbone import TimmBackbone


def scenes(count, seed=0):
    """Each its own smooth pattern, tinted by its class."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    coarse = (
        random.integers(0, 160, (count, 5, 5, 3)) + 90 * np.eye(3, dtype=int)[labels, None, None]
    )
    images = [Image.fromarray(one.astype(np.uint8)).resize((32, 32)) for one in coarse]
    return np.stack(images), labels


def with_versions(images, labels, mirror=False):
    """Three of each, relit, and far apart in the list."""
    versions = [(images * light).astype(np.uint8) for light in (1, 0.98, 0.96)]
    versions[2] = versions[2][:, :, ::-1] if mirror else versions[2]
    return np.concatenate(versions), np.tile(labels, 3)


@given(st.integers(0, 1000), st.integers(2, 6))
def test_planted_groups_are_found_exactly(seed, size):
    random = np.random.default_rng(seed)
    planted = random.permutation(np.arange(40).repeat(size))
    points = random.normal(size=(40, 256))[planted] + random.normal(0, 0.2, (len(planted), 256))
    group = near_duplicates.search(torch.from_numpy(points).float(), planted % 2).group
    assert np.array_equal(group[:, None] == group, planted[:, None] == planted)


def test_a_group_takes_in_a_shot_that_is_too_far_for_a_lone_image():
    points, cosine = torch.eye(400), 0.55  # a distance of 0.45, where all the others are 1
    points[[2, 4]] = points[0].clone()
    for shot, scene in ((6, 0), (10, 8)):
        points[shot] = cosine * points[scene] + (1 - cosine**2) ** 0.5 * points[shot]
    group = near_duplicates.search(points, np.arange(400) % 2).group
    assert np.flatnonzero(np.bincount(group)[group] > 1).tolist() == [0, 2, 4, 6]


def test_a_large_set_is_searched_in_blocks_and_loses_few_pairs(monkeypatch):
    monkeypatch.setattr(neighbours, "_LARGEST_BLOCK", 100)
    points = torch.randn(600, 64).repeat(2, 1) + 0.15 * torch.randn(1200, 64)
    assert max(map(len, neighbours.blocks(points))) <= 100
    group = near_duplicates.search(points, np.arange(1200) % 3).group
    assert np.mean(group[:600] == group[600:]) > 0.97
    assert np.bincount(group).max() == 2


def test_a_style_that_all_classes_share_joins_nothing():
    points = torch.randn(180, 64)
    points[:18] = 0.4 * points[:18] + torch.randn(64)
    assert np.bincount(near_duplicates.search(points, np.arange(180) % 3).group).max() == 1


@pytest.mark.parametrize("apart", [10, 50])
def test_a_class_with_two_looks_is_not_two_groups(apart):
    points = apart * torch.randn(4, 64)[np.arange(200) % 4] + torch.randn(200, 64)
    assert np.bincount(near_duplicates.search(points, np.arange(200) % 2).group).max() <= 2
    assert np.bincount(scenes_in([points], np.arange(200) % 2, np.arange(200))).max() <= 100 / 3


@pytest.fixture
def telling(monkeypatch):
    """The random test transformer sees little but colour. This backbone sees the whole pattern."""
    projection = torch.randn(3 * 32 * 32, 120, generator=torch.Generator().manual_seed(0))
    usual = TimmBackbone.read

    def read(backbone, images, patches):
        features, cells = usual(backbone, images, patches)
        return images.flatten(1) @ projection[:, : features.shape[1]], cells

    monkeypatch.setattr(TimmBackbone, "read", read)


@pytest.mark.usefixtures("telling")
def test_copies_no_longer_break_the_rate_of_a_frozen_backbone(weights):
    def false_alarms(**options):
        model = demur.train(with_versions(*scenes(90)), backbone=weights, cache=False, **options)
        return model.info(), np.mean([row.unknown for row in model.predict(scenes(300, 1)[0])])

    info, rate = false_alarms()
    assert info["near_copies"] == 270 and rate < 0.1
    assert false_alarms(near_copies=False)[1] > 0.3


def test_images_that_vary_in_few_ways_are_not_taken_for_copies():
    points = torch.randn(600, 3) @ torch.randn(3, 64) + 0.01 * torch.randn(600, 64)
    points += 20 * torch.randn(2, 64)[np.arange(600) % 2]
    copies = near_duplicates.search(points, np.arange(600) % 2).copies
    assert len(copies.first) < 25


def test_from_scratch_no_copy_of_a_held_out_image_is_trained_on():
    data = with_versions(*scenes(90), mirror=True)
    with prepared(data, TrainOptions(**{**TINY, "epochs": 1})) as (strategy, inputs):
        split = strategy.fit(inputs).split
    fit, tune, calibrate = (
        set(part.dataset.rows % 90) for part in (split.fit, split.tune, split.calibrate)
    )
    assert calibrate and not (fit & calibrate or fit & tune or tune & calibrate)


def test_different_parts_under_a_like_light_vouch_for_each_other_as_good_images(weights):
    random = np.random.default_rng(0)
    lights = random.normal(0, 15, (80, 3)) @ random.normal(size=(3, 64))
    lit = lights.reshape(80, 8, 8, 1).repeat(4, 1).repeat(4, 2)
    images = (128 + lit + random.normal(0, 15, (80, 32, 32, 3))).clip(0, 255).astype(np.uint8)
    labels = np.zeros(80, int)
    assert near_duplicates.search(near_duplicates.thumbnails(images), labels).group.max() < 60
    model = demur.train((images, labels), one_class=True, backbone=weights, cache=False)
    assert model.info()["near_copies"] < 5


def test_distinct_images_are_left_alone(weights):
    assert demur.train(scenes(90), **{**TINY, "epochs": 1}).info()["near_copies"] == 0


@pytest.mark.usefixtures("telling")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_copies_across_classes_and_in_val_are_named(tmp_path, weights, capsys, is_frozen):
    (images, labels), (held, held_labels) = scenes(90), scenes(30, 1)
    for label, name in enumerate("abc"):
        write_images(tmp_path / "train" / name, images[labels == label])
        write_images(tmp_path / "val" / name, held[held_labels == label])
    Image.fromarray(images[0] + 1).save(tmp_path / "train/b/misfiled.png")
    Image.fromarray(held[2] + 1).save(tmp_path / "train/c/leaked.png")
    info = demur.train(
        tmp_path, **({"backbone": weights, "cache": False} if is_frozen else TINY)
    ).info()
    warnings = capsys.readouterr().err
    assert re.search("in different classes, such as .*a/0.png and .*misfiled.png", warnings)
    assert re.search("near copy in val/, such as .*leaked.png", warnings)
    assert info["images"]["fit"] == 91


def test_a_val_made_of_other_versions_of_the_training_images_stops_training(tmp_path):
    images, labels = scenes(60)
    for label, name in enumerate("abc"):
        write_images(tmp_path / "train" / name, images[labels == label])
        write_images(tmp_path / "val" / name, (images[labels == label] * 0.9).astype(np.uint8))
    with pytest.raises(demur.DemurError, match=r"All the training images of .* near copy in val/"):
        demur.train(tmp_path, **TINY)


def test_exact_copies_count_once_even_without_the_search(weights):
    images, labels = scenes(12)
    with pytest.raises(demur.DemurError, match="there are 12"):
        demur.train((images.repeat(2, 0), labels.repeat(2)), backbone=weights, near_copies=False)


def test_in_a_class_of_a_few_photos_only_true_copies_count_as_one():
    labels = np.arange(24) % 4
    points = 3 * torch.randn(4, 256)[labels] + torch.randn(24, 256)
    points[4] = points[0] + 0.1 * torch.randn(256)
    sure = near_duplicates.search(points, labels).sure_group
    assert sure[0] == sure[4] and sure.max() + 1 == 23


def test_a_small_tight_class_is_not_counted_as_one_image():
    labels = np.arange(30) % 3
    points = 30 * torch.randn(3, 64)[labels] + torch.randn(30, 2) @ torch.randn(2, 64)
    assert near_duplicates.search(points, labels).sure_group.max() + 1 >= 28


def displays(seed, size, count=240, noise=0.5):
    """Shots of shelves, from angles that all shelves share and that change far more than they."""
    random = np.random.default_rng(seed)
    shelf = random.permutation(np.arange(count) // size)
    angles = 2 * random.normal(size=(count, 4)) @ random.normal(size=(4, 256))
    own = 5 * random.normal(size=(3, 256))[shelf % 3] + random.normal(size=(count, 256))[shelf]
    points = own + angles + random.normal(0, noise, (count, 256))
    return torch.from_numpy(points).float(), shelf


@given(st.integers(0, 1000), st.integers(2, 8))
def test_shots_of_a_scene_are_found_where_the_angle_hides_them_from_distances(seed, size):
    points, shelf = displays(seed, size)
    assert adjusted_rand_score(shelf, near_duplicates.search(points, shelf % 3).group) < 0.3
    assert adjusted_rand_score(shelf, scenes_in([points], shelf % 3, np.arange(240))) > 0.85


@pytest.mark.parametrize("seed", range(3))
def test_faint_scenes_are_found_where_most_images_have_other_shots_that_are_no_copies(seed):
    points, shelf = displays(seed, 5, noise=1.35)
    as_shots, as_copies = (
        adjusted_rand_score(shelf, scenes_in([points], shelf % 3, copies))
        for copies in (np.arange(240), shelf)
    )
    assert as_shots > as_copies + 0.08


@pytest.mark.parametrize("classes", [2, 6, 60])
def test_chance_gives_few_images_a_scene(classes):
    labels = np.arange(600) % classes
    points = torch.randn(classes, 128)[labels] + torch.randn(600, 128)
    scene = scenes_in([points, torch.randn(600, 16)], labels, np.arange(600))
    assert np.mean(np.bincount(scene)[scene] > 1) < 0.06
    assert np.array_equal(labels[scene], labels)


@given(st.integers(0, 1000))
def test_classes_that_each_vary_in_a_few_ways_of_their_own_have_no_scenes(seed):
    random, labels = np.random.default_rng(seed), np.arange(300) % 3
    ways = random.normal(size=(3, 8, 128))[labels]
    points = np.einsum("nk,nkd->nd", random.normal(size=(300, 8)), ways)
    assert len(set(scenes_in([torch.from_numpy(points).float()], labels, np.arange(300)))) == 300


def test_a_long_run_of_shots_is_a_tight_group_and_a_chain_of_chance_is_not():
    labels = np.arange(200) % 2
    points = torch.cat([torch.randn(200, 12), 3 * torch.eye(2)[labels]], dim=1)
    points[:60:2, :12] = points[0, :12] + 0.2 * torch.randn(30, 12)
    found = near_duplicates.search(points, labels)
    tight = near_duplicates.without_chains(points, labels, found.group)
    assert len(set(tight[:60:2])) == 1
    assert np.bincount(found.group[1::2]).max() > 15 > np.bincount(tight[1::2]).max()

import numpy as np
import pytest
from onnx import TensorProto, helper

from demur.formats.onnx_preparation import take_any_size
from demur.images.boxes import Box
from demur.images.decode import Preprocess
from demur.runtime.onnx_runtime import import_onnxruntime


def preparing(preprocess):
    """A graph that gives back what its model would see."""
    images = helper.make_tensor_value_info("images", TensorProto.UINT8, ["N", *preprocess.shape])
    seen = helper.make_tensor_value_info("seen", TensorProto.FLOAT, None)
    cast = helper.make_node("Cast", ["images"], ["seen"], to=TensorProto.FLOAT)
    graph = helper.make_graph([cast], "model", [images], [seen])
    take_any_size(graph, preprocess)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    session = import_onnxruntime().InferenceSession(model.SerializeToString())
    return lambda images, **switches: session.run(None, {"images": images, **switches})[0]


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)


def assert_as_pillow(preprocess, images):
    """Pillow sums whole numbers, so a few values round the other way, in each direction.
    From version 13 it shrinks a tall image's height first, which changes the rounding of more."""
    if is_tall := images.shape[1] > 2 * images.shape[2]:
        images = images // 2 + 64  # and which values are clipped
    gaps = np.abs(preparing(preprocess)(images) - np.stack(list(map(preprocess, images))))
    assert gaps.max() <= 2 and np.mean(gaps > 0) < (0.3 if is_tall else 0.003)


@pytest.mark.parametrize("resize", ["squash", "crop"])
@pytest.mark.parametrize(
    "size", [(480, 640), (333, 71), (40, 56), (40, 57), (80, 112), (17, 23), (1, 1), (3, 2000)]
)
def test_any_size_is_resized_as_pillow_does(resize, size):
    assert_as_pillow(Preprocess(40, 56, resize), noise(*size))


def test_the_models_own_size_passes_unchanged():
    assert np.array_equal(preparing(Preprocess(40, 56))(images := noise(40, 56)), images)


@pytest.mark.parametrize("resize", ["squash", "crop"])
def test_a_region_is_cut_first_and_must_be_in_the_image(resize):
    preprocess = Preprocess(40, 56, resize, region=Box(11, 5, 45, 30))
    for size in ((35, 56), (40, 56), (90, 70)):
        assert_as_pillow(preprocess, noise(*size))
    prepare = preparing(preprocess)
    assert np.array_equal(prepare(noise(40, 56), prepared=np.array(True)), noise(40, 56))
    for size in ((34, 56), (35, 55), (4, 9)):
        with pytest.raises(Exception, match="must contain the region 11,5,45,30"):
            prepare(noise(*size))


def test_a_tie_is_rounded_up_however_float32_sums_it():
    # Every seventh of the new pixels lies halfway between two old ones, here a level apart.
    ramps = np.arange(160) + np.arange(90)[:, None]
    images = np.tile(ramps[None, :, :, None], 3).astype(np.uint8)
    middles = preparing(Preprocess(90, 56))(images)[0, :, 3::7, 0]
    assert np.array_equal(middles, ramps[:, 10::20])

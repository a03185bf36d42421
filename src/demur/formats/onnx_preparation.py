"""A model's `Preprocess` as ONNX nodes, from decoded pixels on.

ONNX's own Resize can antialias, but not in TensorRT or OpenVINO. So Pillow's bicubic filter is
written out here, as products of matrices, with Pillow's rounding after each direction.
"""

from typing import Any

import torch

from demur.images.decode import Preprocess
from demur.networks.quantization.nodes import Nodes, Value
from demur.runtime.exported import PREPARED_SWITCH

_AT_ONCE = 16  # new columns in one product, which reads only the old ones that they reach
_REACH = 2.0  # of the filter, in pixels of the coarser image
_HALF = 0.5001  # smooth images have many ties, which float32 would round either way


def take_any_size(graph: Any, preprocess: Preprocess) -> None:
    """Change a graph whose `images` have the model's size, and are first cast to floats."""
    from onnx import TensorProto, helper

    def branch(nodes: Nodes, result: str) -> Any:
        output = helper.make_tensor_value_info(result, TensorProto.FLOAT, [None, None, None, 3])
        return helper.make_graph(nodes.protos(), nodes.prefix, [], [output], nodes.initializers())

    start, kept, resized = Nodes("preparation."), Nodes("kept."), _Resizing("resized.")
    pixels = start.node("Cast", "images", to=TensorProto.FLOAT)
    if preprocess.region is None:
        is_prepared = _has_size(start, pixels, preprocess)
    else:  # the size cannot tell, since a camera's images may have the model's
        is_prepared = PREPARED_SWITCH
        add_switch(graph, PREPARED_SWITCH, False)
    either = start.node(
        "If",
        is_prepared,
        then_branch=branch(kept, kept.node("Identity", pixels)),
        else_branch=branch(resized, resized.prepared(pixels, preprocess)),
    )
    # OpenVINO drops a branch's result when it enlarges the memory for later nodes. It keeps what
    # a node of computed size reads, so one such passes the whole batch on.
    count = start.node("Shape", "images", end=1)
    prepared = start.node(
        "Reshape", start.node("Slice", either, [0], count), [0, *preprocess.shape]
    )
    for node in graph.node:
        node.input[:] = [prepared if name == "images" else name for name in node.input]
    nodes = [*start.protos(), *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(start.initializers())
    _, height, width, _ = graph.input[0].type.tensor_type.shape.dim
    height.dim_param, width.dim_param = "height", "width"


def add_switch(graph: Any, name: str, default: bool) -> None:
    """An input that callers may leave out."""
    from onnx import TensorProto, helper

    graph.input.append(helper.make_tensor_value_info(name, TensorProto.BOOL, []))
    graph.initializer.append(helper.make_tensor(name, TensorProto.BOOL, [], [default]))


def _has_size(nodes: Nodes, pixels: str, preprocess: Preprocess) -> str:
    shape = nodes.node("Shape", pixels)
    sides = enumerate((preprocess.height, preprocess.width), start=1)
    same = [nodes.node("Equal", nodes.node("Gather", shape, axis), side) for axis, side in sides]
    return nodes.node("And", *same)


class _Resizing(Nodes):
    def prepared(self, pixels: str, preprocess: Preprocess) -> str:
        from onnx import TensorProto

        if preprocess.region is not None:
            x, y, across, down = preprocess.region
            cut = self.node("Slice", pixels, [y, x], [y + down, x + across], [1, 2])
            # A slice past the edge is only shorter. This fails, and runtimes show the node's name.
            demand = f"the image must contain the region {x},{y},{across},{down}"
            pixels = self.node("Reshape", cut, [0, down, across, 3], name=demand)
        shape = self.node("Cast", self.node("Shape", pixels), to=TensorProto.FLOAT)
        height, width = (self.node("Gather", shape, axis) for axis in (1, 2))
        step_down = self.node("Div", height, float(preprocess.height))
        step_across = self.node("Div", width, float(preprocess.width))
        if preprocess.resize == "crop":
            step_down = step_across = self.node("Min", step_down, step_across)
        pixels = self.resampled(pixels, width, preprocess.width, step_across)
        return self.resampled(pixels, height, preprocess.height, step_down)

    def resampled(self, pixels: str, old: str, new: int, step: str) -> str:
        """(N, other, old, 3) to (N, new, other, 3): the middle `new` x `step` of the old side."""
        from onnx import TensorProto

        node, runs = self.node, -(-new // _AT_ONCE)
        positions = torch.arange(runs * _AT_ONCE).clamp(max=new - 1).view(runs, _AT_ONCE, 1)
        middle = node("Mul", node("Sub", old, 1.0), 0.5)
        centres = node("Add", middle, node("Mul", positions - (new - 1) / 2, step))
        stretch = node("Max", step, 1.0)
        reach = node("Mul", stretch, _REACH)
        span = node("Add", node("Mul", step, float(_AT_ONCE)), node("Mul", reach, 2.0))
        first = node("Ceil", node("Sub", node("Gather", centres, [0], axis=1), reach))
        sources = node("Add", first, node("Range", 0.0, span, 1.0))  # (runs, 1, span)
        inside = node("Min", node("Max", sources, 0.0), node("Sub", old, 1.0))
        weights = self.cubic(node("Div", node("Abs", node("Sub", sources, centres)), stretch))
        weights = node("Where", node("Equal", sources, inside), weights, 0.0)
        weights = node("Div", weights, node("ReduceSum", weights, [2]))

        lines = node("Reshape", node("Transpose", pixels, perm=[0, 2, 1, 3]), [0, 0, -1])
        indices = node("Cast", node("Reshape", inside, [runs, -1]), to=TensorProto.INT64)
        sums = node("MatMul", weights, node("Gather", lines, indices, axis=1))
        sums = node("Slice", node("Reshape", sums, [0, runs * _AT_ONCE, -1, 3]), [0], [new], [1])
        return node("Clip", node("Floor", node("Add", sums, _HALF)), 0.0, 255.0)

    def cubic(self, distances: str) -> str:
        """Keys's kernel, with a = -0.5."""

        def polynomial(highest: Value, *others: float) -> Value:
            for coefficient in others:
                highest = self.node("Add", self.node("Mul", highest, distances), coefficient)
            return highest

        distances = self.node("Min", distances, _REACH)
        near, far = polynomial(1.5, -2.5, 0.0, 1.0), polynomial(-0.5, 2.5, -4.0, 2.0)
        return self.node("Where", self.node("Less", distances, 1.0), near, far)

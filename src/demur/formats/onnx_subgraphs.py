"""Moving nodes of a flat ONNX graph into a branch or a loop."""

from collections.abc import Iterable, Iterator
from typing import Any

from demur.formats.onnx_preparation import add_switch
from demur.networks import in_turn
from demur.runtime.exported import HEAT_SWITCH


def make_heat_map_optional(graph: Any) -> None:
    """ONNX Runtime computes every output, asked for or not. So the nodes that serve the heat map
    alone move into a branch, which an optional input can turn off."""
    from onnx import TensorProto, helper

    others = {output.name for output in graph.output} - {"heat_map"}
    shared, own = _needed_and_rest(graph.node, others)
    last = next(node for node in own if "heat_map" in node.output)
    last.output[:] = ["computed_heat_map"]
    blank = helper.make_tensor("blank", TensorProto.FLOAT, [1, 1, 1], [0])
    nothing = helper.make_node("Constant", [], ["no_heat_map"], value=blank)
    choice = helper.make_node(
        "If",
        [HEAT_SWITCH],
        ["heat_map"],
        then_branch=helper.make_graph(own, "heat", [], _floats(["computed_heat_map"])),
        else_branch=helper.make_graph([nothing], "no_heat", [], _floats(["no_heat_map"])),
    )
    del graph.node[:]
    graph.node.extend([*shared, choice])
    add_switch(graph, HEAT_SWITCH, True)


def make_loops(graph: Any) -> None:
    """Each turn that `in_turn` marked becomes a Scan, with the nodes and weights that serve it
    alone."""
    from onnx import helper

    def marks(kind: str) -> list[Any]:
        return [node for node in graph.node if node.op_type == kind]

    while marks(in_turn.LAST):
        first, last = marks(in_turn.FIRST)[0], marks(in_turn.LAST)[0]
        scan = helper.make_node("Scan", first.input, last.output, num_scan_inputs=1)
        nodes = [scan if node == last else node for node in graph.node if node != first]
        outer, inner = _needed_and_rest(nodes, [output.name for output in graph.output])
        read_outside = {name for node in outer for name in _inputs_of(node)}
        weights = [
            graph.initializer.pop(index)
            for index, one in reversed(list(enumerate(graph.initializer)))
            if one.name not in read_outside
        ]
        given = [one for one in graph.value_info if one.name in first.output]  # with its shape
        body = helper.make_graph(inner, "turn", given, _floats(last.input), weights)
        scan.attribute.append(helper.make_attribute("body", body))
        del graph.node[:]
        graph.node.extend(outer)


def _needed_and_rest(nodes: Iterable[Any], results: Iterable[str]) -> tuple[list[Any], list[Any]]:
    """The nodes that lead to these results, and the others."""
    names = set(results)
    needed: list[Any] = []
    rest: list[Any] = []
    for node in reversed(list(nodes)):
        if names.isdisjoint(node.output):
            rest.insert(0, node)
        else:
            needed.insert(0, node)
            names.update(_inputs_of(node))
    return needed, rest


def _inputs_of(node: Any) -> Iterator[str]:
    """With those that its subgraphs take from outside."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _inputs_of(inner)


def _floats(names: Iterable[str]) -> list[Any]:
    from onnx import TensorProto, helper

    return [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]

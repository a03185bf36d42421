"""Writing ONNX nodes by hand."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

STAND_INS = "demur"  # the domain of nodes that torch exports, and that are then replaced
Value = str | Tensor | float | list[int]  # the name of an earlier result, or a constant


class Node(NamedTuple):
    kind: str
    inputs: list[str]
    results: list[str]
    domain: str
    attributes: dict[str, Any]


class Nodes:
    """A growing list of nodes, whose results go by their names."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}

    def node(
        self, kind: str, *inputs: Value, result: str = "", domain: str = "", **attributes: Any
    ) -> str:
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        result = result or f"{self.prefix}value{len(self.nodes)}"
        self.nodes.append(Node(kind, names, [result], domain, attributes))
        return result

    def node_of_several(self, kind: str, *inputs: Value, results: int) -> list[str]:
        first = self.node(kind, *inputs)
        self.nodes[-1].results.extend(f"{first}.{index}" for index in range(1, results))
        return list(self.nodes[-1].results)

    def constant(self, values: Tensor | float | list[int]) -> str:
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants[name] = torch.as_tensor(values).detach().contiguous().numpy()
        return name

    def protos(self) -> list[Any]:
        from onnx.helper import make_node

        return [
            make_node(kind, inputs, results, domain=domain or None, **attributes)
            for kind, inputs, results, domain, attributes in self.nodes
        ]

    def initializers(self) -> list[Any]:
        from onnx import numpy_helper

        return [numpy_helper.from_array(array, name) for name, array in self.constants.items()]

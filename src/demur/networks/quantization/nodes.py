"""Writing ONNX nodes by hand."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Value = str | Tensor | float | list[int]  # the name of an earlier result, or a constant


class Nodes:
    """A growing list of nodes, whose results go by their names."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}

    def node(self, kind: str, *inputs: Value, result: str = "", **attributes: Any) -> str:
        from onnx import helper

        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        result = result or f"{self.prefix}value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [result], **attributes))
        return result

    def node_of_several(self, kind: str, *inputs: Value, results: int) -> list[str]:
        first = self.node(kind, *inputs)
        self.nodes[-1].output.extend(f"{first}.{index}" for index in range(1, results))
        return list(self.nodes[-1].output)

    def constant(self, values: Tensor | float | list[int]) -> str:
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants[name] = torch.as_tensor(values).detach().contiguous().numpy()
        return name

    def initializers(self) -> list[Any]:
        from onnx import numpy_helper

        return [numpy_helper.from_array(array, name) for name, array in self.constants.items()]

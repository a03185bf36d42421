"""A graph as the bytes of an ONNX model, by the field numbers of onnx.proto. It spares `predict`
the import of onnx, which can take a second."""

import struct
from collections.abc import Mapping, Sequence

import numpy as np

from demur.networks.quantization.nodes import Node, Nodes

_IR_VERSION = 11
_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int64": 7}
_ATTRIBUTES = {float: (2, 1), int: (3, 2), str: (4, 3)}  # its field, and its AttributeType
_EXTERNAL = 1

Field = int | float | str | bytes


def serialised(
    graph: Nodes, source: str, outputs: Sequence[str], opsets: Mapping[str, int]
) -> tuple[bytes, dict[str, np.ndarray]]:
    """Tokens of one image in and out. The matrices are left out, for the session to be given."""
    matrices = {name: array for name, array in graph.constants.items() if array.ndim == 2}
    body = _message(
        *((1, _node(node)) for node in graph.nodes),
        (2, "blocks"),
        *((5, _tensor(name, array, name in matrices)) for name, array in graph.constants.items()),
        (11, _tokens(source)),
        *((12, _tokens(name)) for name in outputs),
    )
    imports = ((8, _message((1, domain), (2, version))) for domain, version in opsets.items())
    return _message((1, _IR_VERSION), (7, body), *imports), matrices


def _node(node: Node) -> bytes:
    def attribute(name: str, value: Field) -> bytes:
        number, kind = _ATTRIBUTES[type(value)]
        return _message((1, name), (number, value), (20, kind))

    return _message(
        *((1, name) for name in node.inputs),
        *((2, name) for name in node.results),
        (4, node.kind),
        *((5, attribute(*one)) for one in node.attributes.items()),
        (7, node.domain),
    )


def _tensor(name: str, array: np.ndarray, is_external: bool) -> bytes:
    about = _message(*((1, side) for side in array.shape), (2, _TYPES[array.dtype.name]), (8, name))
    if is_external:
        return about + _message((13, _message((1, "location"), (2, name))), (14, _EXTERNAL))
    return about + _message((9, array.tobytes()))


def _tokens(name: str) -> bytes:
    shape = _message((1, _message((1, 1))), (1, b""), (1, b""))  # 1 x any x any
    return _message((1, name), (2, _message((1, _message((1, _TYPES["float32"]), (2, shape))))))


def _message(*fields: tuple[int, Field]) -> bytes:
    return b"".join(_field(*one) for one in fields)


def _field(number: int, value: Field) -> bytes:
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    content = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)

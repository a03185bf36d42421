"""A vision transformer's blocks in 8-bit arithmetic, run by ONNX Runtime on the CPU.

Each image is a call of its own on a thread of its own, so nothing that shares its batch can move
its scales.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur.networks.quantization.block_graph import OPSETS, BlockGraph, PortableGraph, mixing_of
from demur.networks.quantization.nodes import STAND_INS
from demur.networks.quantization.wire_format import serialised
from demur.runtime.onnx_runtime import import_onnxruntime

ATTENTION = -1  # stands among the numbers of blocks, for a sum of what their attention adds
_MIXED_CHANNELS = 128
_PLAIN_LAYERS = frozenset(
    {"Block", "Attention", "Mlp", "Linear", "LayerNorm", "LayerScale", "GELU", "GELUTanh"}
    | {"PackedLinear", "Dropout", "Identity"}
)
_suspended = ContextVar("suspended", default=False)


def is_faster() -> bool:
    """Measured on x86 alone. Apple's processors have a float32 unit that 8 bits would miss."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def can_run(model: Any) -> bool:
    """Whether its blocks are the plain kind that the graph below computes."""

    def is_plain(block: Any) -> bool:
        layers = {type(layer).__name__ for layer in block.modules()}
        linear = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
        norms = [layer for layer in block.modules() if isinstance(layer, nn.LayerNorm)]
        has_biases = all(layer.bias is not None for layer in (*linear, *norms))
        return layers <= _PLAIN_LAYERS and (len(linear), len(norms), has_biases) == (4, 2, True)

    return all(map(is_plain, model.blocks)) and model.embed_dim % 2 == 0


@contextmanager
def suspended(applies: bool = True) -> Iterator[None]:
    """For gradients and hooks, which need the blocks to run in torch."""
    token = _suspended.set(applies or _suspended.get())
    try:
        yield
    finally:
        _suspended.reset(token)


def is_suspended() -> bool:
    return _suspended.get()


class EightBitBlocks:
    """Tokens in, the tokens after each block of `wanted` out. With `class_only`, the last of
    these holds the class token alone, which spares most of that block's work. With blocks to be
    `summed`, it also gives their `ATTENTION`."""

    def __init__(
        self, model: Any, wanted: Sequence[int], class_only: bool, summed: Sequence[int] = ()
    ) -> None:
        self.model, self.wanted, self.class_only = model, sorted(wanted), class_only
        self.summed, self.outputs = summed, self.wanted + [ATTENTION] * bool(summed)
        self.mixing = mixing_of(math.gcd(model.embed_dim, _MIXED_CHANNELS))
        self._session: Any = None  # no cached_property: before Python 3.12, all share one lock

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def _new_session(self) -> Any:
        onnxruntime = import_onnxruntime()
        graph = BlockGraph(self.mixing, self.model.patch_embed.num_patches)
        outputs = self.added_to(graph, "tokens")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model, matrices = serialised(graph, "tokens", outputs, OPSETS)
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(one) for one in matrices.values()]
        options.add_external_initializers(list(matrices), values)
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def added_to(self, graph: BlockGraph, tokens: str) -> list[str]:
        return graph.blocks(tokens, self.model.blocks, self.wanted, self.class_only, self.summed)

    def __call__(self, tokens: Tensor) -> dict[int, Tensor]:
        return dict(zip(self.outputs, self.run(tokens), strict=True))

    def shapes(self, tokens: Tensor) -> list[tuple[int, ...]]:
        shapes = [tuple(tokens.shape) for _ in self.outputs]
        if self.class_only:
            shapes[-1] = (tokens.shape[0], 1, tokens.shape[2])
        return shapes

    def run(self, tokens: Tensor) -> Sequence[Tensor]:
        session = self._session = self._session or self._new_session()
        given = tokens.numpy()
        outputs = [np.empty(shape, np.float32) for shape in self.shapes(tokens)]

        def run_one(row: int) -> None:
            found = session.run(None, {"tokens": given[row : row + 1]})
            for output, one in zip(outputs, found, strict=True):
                output[row] = one[0]

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(run_one, range(len(given))))
        return list(map(torch.from_numpy, outputs))


class ExportedBlocks(EightBitBlocks):
    """Stands for the blocks while torch exports the rest: one node, which `nodes_for` replaces."""

    def __init__(self, engine: EightBitBlocks, name: str) -> None:
        super().__init__(engine.model, engine.wanted, engine.class_only, engine.summed)
        self.name = name

    def run(self, tokens: Tensor) -> Sequence[Tensor]:
        shapes = self.shapes(tokens)
        types = [torch.float32] * len(shapes)
        return torch.onnx.ops.symbolic_multi_out(
            f"{STAND_INS}::{self.name}", [tokens], dtypes=types, shapes=shapes, version=1
        )

    def nodes_for(self, source: str, results: Sequence[str]) -> PortableGraph:
        """Named after the first result, since a graph may pass through the blocks twice."""
        graph = PortableGraph(self.mixing, self.model.patch_embed.num_patches, f"{results[0]}.")
        found = self.added_to(graph, source)
        for value, name in zip(found, results, strict=True):
            graph.node("Identity", value, result=name)
        return graph

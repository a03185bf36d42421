"""A vision transformer's blocks in 8-bit arithmetic, run by ONNX Runtime on the CPU.

Each image is a call of its own on a thread of its own, so nothing that shares its batch can move
its scales.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_OPSETS = {"": 20, "com.microsoft": 1}
_MIXED_CHANNELS = 128
_PLAIN_LAYERS = frozenset(
    {"Block", "Attention", "Mlp", "Linear", "LayerNorm", "LayerScale", "GELU", "GELUTanh"}
    | {"Dropout", "Identity"}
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
    these holds the class token alone, which spares most of that block's work."""

    def __init__(self, model: Any, wanted: Sequence[int], class_only: bool) -> None:
        self.model, self.wanted, self.class_only = model, sorted(wanted), class_only
        self.mixing = _mixing(math.gcd(model.embed_dim, _MIXED_CHANNELS))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    @cached_property
    def session(self) -> Any:
        import onnxruntime

        graph, tokens, outputs = _Graph(self.mixing), "tokens", []
        for index, block in enumerate(self.model.blocks[: self.wanted[-1] + 1]):
            tokens = graph.block(tokens, block, self.class_only and index == self.wanted[-1])
            if index in self.wanted:
                outputs.append(tokens)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(
            graph.serialised("tokens", outputs), options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, tokens: Tensor) -> dict[int, Tensor]:
        session = self.session

        def run(image: Tensor) -> list[np.ndarray]:
            return session.run(None, {"tokens": image.numpy()})

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            by_image = list(pool.map(run, _mixed(tokens, self.mixing).split(1)))
        by_block = (torch.from_numpy(np.concatenate(one)) for one in zip(*by_image, strict=True))
        return {
            index: _mixed(found, self.mixing.T)
            for index, found in zip(self.wanted, by_block, strict=True)
        }


def _mixing(size: int) -> Tensor:
    """A rotation of the channels that spreads the few huge ones, which would use up the 8 bits,
    over many (as in QuaRot, Ashkboos et al. 2024). It keeps the mean, so layer norm ignores it."""
    columns = np.random.default_rng(0).standard_normal((2, size, size))
    columns[:, :, 0] = 1
    first, second = np.linalg.qr(columns).Q
    return torch.from_numpy(first @ second.T).float()


def _mixed(values: Tensor, mixing: Tensor) -> Tensor:
    return (values.unflatten(-1, (-1, len(mixing))) @ mixing).flatten(-2)


class _Graph:
    """Builds the ONNX graph. Values are known by their names, and tokens are always mixed."""

    def __init__(self, mixing: Tensor) -> None:
        self.mixing = mixing
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def block(self, tokens: str, block: Any, class_only: bool) -> str:
        normed = self.norm(tokens, block.norm1)
        weight, bias = self.reading(block.norm1, block.attn.qkv)
        query, key, value = (
            self.linear(normed, *part) for part in zip(weight.chunk(3), bias.chunk(3), strict=True)
        )
        if class_only:
            tokens, query = self.first_token(tokens), self.first_token(query)
        attended = self.node(
            "MultiHeadAttention",
            [query, key, value],
            domain="com.microsoft",
            num_heads=block.attn.num_heads,
        )
        change = self.linear(attended, *self.writing(block.attn.proj, block.ls1))
        tokens = self.node("Add", [tokens, change])

        normed = self.norm(tokens, block.norm2)
        hidden = self.linear(normed, *self.reading(block.norm2, block.mlp.fc1))
        form = "tanh" if "Tanh" in type(block.mlp.act).__name__ else "none"
        hidden = self.node("Gelu", [hidden], approximate=form)
        change = self.linear_by_token(hidden, *self.writing(block.mlp.fc2, block.ls2))
        return self.node("Add", [tokens, change])

    def reading(self, norm: nn.LayerNorm, layer: nn.Linear) -> tuple[Tensor, Tensor]:
        """The layer with its norm's scale and shift folded in, for mixed tokens."""
        bias = layer.bias + layer.weight @ norm.bias
        return _mixed(layer.weight * norm.weight, self.mixing), bias

    def writing(self, layer: nn.Linear, layer_scale: nn.Module) -> tuple[Tensor, Tensor]:
        """The layer with the scale after it folded in, giving mixed tokens."""
        gain = getattr(layer_scale, "gamma", 1)
        weight = _mixed(layer.weight.T * gain, self.mixing).T
        return weight, _mixed(layer.bias * gain, self.mixing)

    def norm(self, tokens: str, norm: nn.LayerNorm) -> str:
        ones = self.constant(torch.ones_like(norm.weight))
        return self.node("LayerNormalization", [tokens, ones], epsilon=norm.eps)

    def linear(self, values: str, weight: Tensor, bias: Tensor | None = None) -> str:
        # Without VNNI, products are added in pairs in 16 bits: no pair may overflow that.
        pairs = weight[:, ::2].abs() + weight[:, 1::2].abs()
        step = pairs.amax(dim=1).clamp(min=1e-12) / 127
        whole = (weight / step[:, None]).round().to(torch.int8).T
        inputs = [values, self.constant(whole), self.constant(step)]
        if bias is not None:
            inputs += ["", self.constant(bias)]
        return self.node("DynamicQuantizeMatMul", inputs, domain="com.microsoft")

    def linear_by_token(self, values: str, weight: Tensor, bias: Tensor) -> str:
        """Each token on its own scale: inside the MLP a few are hundreds of times the others."""
        largest = self.node("ReduceMax", [values, self.constant(torch.tensor([-1]))])
        scale = self.node("Max", [largest, self.constant(torch.tensor(0.2))])  # GELU is > -0.2
        product = self.linear(self.node("Div", [values, scale]), weight)
        return self.node("Add", [self.node("Mul", [product, scale]), self.constant(bias)])

    def first_token(self, tokens: str) -> str:
        return self.node("Gather", [tokens, self.constant(torch.tensor([0]))], axis=1)

    def node(self, kind: str, inputs: list[str], **attributes: Any) -> str:
        from onnx import helper

        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, values: Tensor) -> str:
        from onnx import numpy_helper

        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(values.detach().contiguous().numpy(), name))
        return name

    def serialised(self, source: str, outputs: list[str]) -> bytes:
        from onnx import TensorProto, helper

        def described(name: str) -> Any:
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None])

        graph = helper.make_graph(
            self.nodes, "blocks", [described(source)], [*map(described, outputs)], self.constants
        )
        opsets = [helper.make_opsetid(*entry) for entry in _OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

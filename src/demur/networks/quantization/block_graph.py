"""A vision transformer's blocks as ONNX nodes that multiply in 8 bits."""

from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur.base.products import dot_products
from demur.networks.quantization.nodes import Nodes

REVISION = 4  # raised whenever the arithmetic changes, so that cached features are computed again
OPSETS = {"": 23, "com.microsoft": 1}
_LEAST_HIDDEN = 0.2  # GELU is above minus this
_LOWEST_ZERO = 32
_DEVIATIONS_KEPT = 3.5
_MOST_IN_ONE_PIECE = 800  # patches; above, attention in pieces is quicker, and spares memory


@cache
def mixing_of(size: int) -> Tensor:
    """A rotation of the channels that spreads the few huge ones, which would use up the 8 bits,
    over many (as in QuaRot, Ashkboos et al. 2024). It keeps the mean, so layer norm ignores it."""
    columns = np.random.default_rng(0).standard_normal((2, size, size))
    columns[:, :, 0] = 1
    first, second = np.linalg.qr(columns).Q
    return torch.from_numpy(first @ second.T).float()


@torch.no_grad()
def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, inputs x outputs, and each output's step. Without VNNI, products are added
    in pairs in 16 bits: no pair may overflow that."""
    sizes = weight.abs()
    step = (sizes[:, ::2] + sizes[:, 1::2]).amax(dim=1).clamp(min=1e-12) / 127
    whole = torch.div(weight, step[:, None], out=sizes).round_().to(torch.int8)
    return whole.T[None].contiguous()[0], step  # torch transposes a lone matrix on one thread


def _hidden_zero(weight: Tensor, bias: Tensor) -> int:
    """The level, of 255, that stands for 0 after this layer and GELU. It is higher where the
    layer's values are small, since the negative ones are then more of their range."""
    largest = float((bias + _DEVIATIONS_KEPT * weight.norm(dim=1)).max().clamp(min=_LEAST_HIDDEN))
    return max(_LOWEST_ZERO, round(255 * _LEAST_HIDDEN / (_LEAST_HIDDEN + largest)))


class BlockGraph(Nodes):
    """With ONNX Runtime's own operators. Values go by their names; between blocks, tokens are
    mixed."""

    def __init__(self, mixing: Tensor, patches: int, prefix: str = "") -> None:
        super().__init__(prefix)
        self.mixing, self.patches = mixing, patches

    def blocks(
        self,
        tokens: str,
        blocks: Any,
        wanted: Sequence[int],
        class_only: bool,
        summed: Sequence[int],
    ) -> list[str]:
        width, outputs, changes = len(blocks[0].norm1.weight), [], []
        tokens = self.rotated(tokens, self.mixing, width)
        for index, block in enumerate(blocks[: wanted[-1] + 1]):
            tokens, change = self.block(tokens, block, class_only and index == wanted[-1])
            outputs += [tokens] * (index in wanted)
            changes += [change] * (index in summed)
        outputs += [reduce(partial(self.node, "Add"), changes)] if summed else []
        return [self.rotated(one, self.mixing.T, width) for one in outputs]

    def rotated(self, tokens: str, rotation: Tensor, width: int) -> str:
        """By a constant of its own: OpenVINO takes a matrix and its Transpose for the same."""
        runs = self.node("Reshape", tokens, [0, 0, width // len(rotation), len(rotation)])
        return self.node("Reshape", self.node("MatMul", runs, rotation), [0, 0, width])

    def block(self, tokens: str, block: Any, class_only: bool) -> tuple[str, str]:
        """The tokens after it, and what its attention added to them."""
        normed = self.norm(tokens, block.norm1)
        query, key, value = self.three_linear(normed, *self.reading(block.norm1, block.attn.qkv))
        if class_only:
            tokens, query = self.first_token(tokens), self.first_token(query)
        attended = self.attention(query, key, value, block.attn.num_heads)
        by_attention = self.projection(attended, *self.writing(block.attn.proj, block.ls1))
        tokens = self.node("Add", tokens, by_attention)

        first = self.reading(block.norm2, block.mlp.fc1)
        hidden = self.linear(self.norm(tokens, block.norm2), *first)
        form = "tanh" if "Tanh" in type(block.mlp.act).__name__ else "none"
        hidden = self.node("Gelu", hidden, approximate=form)
        second = self.writing(block.mlp.fc2, block.ls2)
        change = self.linear_by_token(hidden, *second, zero_level=_hidden_zero(*first))
        return self.node("Add", tokens, change), by_attention

    def three_linear(self, values: str, weight: Tensor, bias: Tensor) -> list[str]:
        levels, step, zero = self.node_of_several("DynamicQuantizeLinear", values, results=3)
        parts = zip(weight.chunk(3), bias.chunk(3), strict=True)
        return [self.product(levels, step, zero, *part) for part in parts]

    def attention(self, query: str, key: str, value: str, heads: int) -> str:
        inputs = [query, key, value]
        if self.patches <= _MOST_IN_ONE_PIECE:
            return self.node("Attention", *inputs, q_num_heads=heads, kv_num_heads=heads)
        return self.node("MultiHeadAttention", *inputs, domain="com.microsoft", num_heads=heads)

    def projection(self, values: str, weight: Tensor, bias: Tensor) -> str:
        return self.linear(values, weight, bias)

    def reading(self, norm: nn.LayerNorm, layer: nn.Linear) -> tuple[Tensor, Tensor]:
        """The layer with its norm's scale and shift folded in, for mixed tokens."""
        weight = layer.weight
        return self.mixed_rows(weight * norm.weight), layer.bias + weight @ norm.bias

    def writing(self, layer: nn.Linear, layer_scale: nn.Module) -> tuple[Tensor, Tensor]:
        """The layer with the scale after it folded in, giving mixed tokens."""
        gain = getattr(layer_scale, "gamma", 1)
        return self.mixed_rows(layer.weight.T * gain).T, self.mixed_rows(layer.bias * gain)

    def mixed_rows(self, weight: Tensor) -> Tensor:
        runs = weight.contiguous().view(-1, len(self.mixing))
        return dot_products(runs, self.mixing.T).view(weight.shape)

    def norm(self, tokens: str, norm: nn.LayerNorm) -> str:
        ones = self.constant(torch.ones_like(norm.weight))
        return self.node("LayerNormalization", tokens, ones, epsilon=norm.eps)

    def linear(self, values: str, weight: Tensor, bias: Tensor) -> str:
        levels, step, zero = self.node_of_several("DynamicQuantizeLinear", values, results=3)
        return self.product(levels, step, zero, weight, bias)

    def product(self, levels: str, step: str, zero: str, weight: Tensor, bias: Tensor) -> str:
        """A linear layer on the values (levels - zero) x step."""
        whole, weight_step = map(self.constant, _rounded(weight))
        inputs = [levels, whole, step, weight_step, zero, "", self.constant(bias)]
        return self.node("MatMulIntegerToFloat", *inputs, domain="com.microsoft")

    def linear_by_token(self, values: str, weight: Tensor, bias: Tensor, zero_level: int) -> str:
        """Each token on its own scale: inside the MLP a few are hundreds of times the others."""
        largest = self.node("ReduceMax", values, [-1])
        step = self.node("Div", largest, 255.0 - zero_level)
        step = self.node("Max", step, _LEAST_HIDDEN / zero_level)
        steps = self.node("Reshape", step, [-1])
        zero = self.constant(torch.tensor(zero_level, dtype=torch.uint8))
        zeros = self.node("Expand", zero, self.node("Shape", steps))
        levels = self.node("QuantizeLinear", values, steps, zeros, axis=1)
        product = self.product(levels, self.constant(1.0), zero, weight, torch.zeros_like(bias))
        return self.node("Add", self.node("Mul", product, step), bias)

    def first_token(self, tokens: str) -> str:
        return self.node("Gather", tokens, [0], axis=1)


class PortableGraph(BlockGraph):
    """With standard operators alone, and the symmetric 8 bits that TensorRT asks for. Every scale
    is fixed or one token's own, so nothing that shares an image's batch can move it."""

    head_size: int

    def block(self, tokens: str, block: Any, class_only: bool) -> tuple[str, str]:
        self.head_size = block.attn.head_dim
        return super().block(tokens, block, class_only)

    def norm(self, tokens: str, norm: nn.LayerNorm) -> str:
        # At worst, one run of mixed channels holds a token's whole length.
        reach = _DEVIATIONS_KEPT * (len(norm.weight) / len(self.mixing)) ** 0.5
        return self.in_eight_bits(super().norm(tokens, norm), reach)

    def three_linear(self, values: str, weight: Tensor, bias: Tensor) -> list[str]:
        # As one product: ONNX Runtime fuses the rounding only into a single reader.
        all_three, size = self.linear(values, weight, bias), len(weight) // 3
        spans = ([start, start + size, 2] for start in range(0, len(weight), size))
        return [
            self.node("Slice", all_three, *(self.constant([one]) for one in span)) for span in spans
        ]

    def attention(self, query: str, key: str, value: str, heads: int) -> str:
        def by_head(values: str, order: list[int]) -> str:
            shape = self.constant([0, 0, heads, self.head_size])
            return self.node("Transpose", self.node("Reshape", values, shape), perm=order)

        products = self.node("MatMul", by_head(query, [0, 2, 1, 3]), by_head(key, [0, 2, 3, 1]))
        scaled = self.node("Mul", products, self.head_size**-0.5)
        weights = self.node("Softmax", scaled, axis=-1)
        attended = self.node("MatMul", weights, by_head(value, [0, 2, 1, 3]))
        shape = self.constant([0, 0, heads * self.head_size])
        return self.node("Reshape", self.node("Transpose", attended, perm=[0, 2, 1, 3]), shape)

    def projection(self, values: str, weight: Tensor, bias: Tensor) -> str:
        return self.by_token(values, self.node("Abs", values), 1e-6, weight, bias)

    def linear_by_token(self, values: str, weight: Tensor, bias: Tensor, zero_level: int) -> str:
        return self.by_token(values, values, _LEAST_HIDDEN, weight, bias)

    def by_token(self, values: str, sizes: str, least: float, weight: Tensor, bias: Tensor) -> str:
        largest = self.node("ReduceMax", sizes, [-1])
        scale = self.node("Max", largest, least)
        product = self.linear(self.in_eight_bits(self.node("Div", values, scale), 1), weight)
        return self.node("Add", self.node("Mul", product, scale), bias)

    def linear(self, values: str, weight: Tensor, bias: Tensor | None = None) -> str:
        whole, step = _rounded(weight)
        inputs = [*map(self.constant, (whole, step, torch.zeros_like(whole[0])))]
        product = self.node("MatMul", values, self.node("DequantizeLinear", *inputs, axis=1))
        return product if bias is None else self.node("Add", product, bias)

    def in_eight_bits(self, values: str, reach: float) -> str:
        zero = torch.tensor(0, dtype=torch.int8)
        scale = [self.constant(reach / 127), self.constant(zero)]
        return self.node("DequantizeLinear", self.node("QuantizeLinear", values, *scale), *scale)

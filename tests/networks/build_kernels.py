"""Builds each kernel for an H100, which needs none. The interpreter accepts more than this does."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from demur.networks.backbones import fused

CONSTANTS = {"pools": True, "tall": 16, "wide": 128}
TYPES = {
    **dict.fromkeys(CONSTANTS, "constexpr"),
    **dict.fromkeys(["count", "channels", "width"], "i32"),
    **dict.fromkeys(["maps", "pooled", "gradient", "result"], "*bf16"),
    **dict.fromkeys(["affine", "parts", "sums"], "*fp32"),
    "winners": "*i8",
}

for kernel in (fused._pool_and_sum, fused._activate, fused._sum_gradients, fused._pass_back):
    signature = {name: TYPES[name] for name in kernel.arg_names}
    constants = {name: value for name, value in CONSTANTS.items() if name in signature}
    triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))

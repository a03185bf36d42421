"""Copying a network that was built elsewhere, out of whatever PyTorch has wrapped it in."""

import copy

import torch
from torch import Tensor, nn

from demur.base.errors import DemurError, first_line

_HOLDERS = (
    nn.DataParallel,
    nn.parallel.DistributedDataParallel,
    torch.optim.swa_utils.AveragedModel,
)


def unwrapped(network: nn.Module) -> nn.Module:
    """Without the wrappers for several GPUs, averaged weights and `torch.compile`."""
    if isinstance(network, _HOLDERS):
        return unwrapped(network.module)
    return unwrapped(network._modules["_orig_mod"]) if _is_compiled(network) else network  # type: ignore[arg-type]


def own_copy(network: nn.Module) -> nn.Module:
    """In float32 on the CPU, for inference. The names of its weights are unchanged."""
    _check_usable(network)
    # Pruning and the older weight norms keep a computed weight, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for module in network.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        own = copy.deepcopy(network, computed).float().cpu().eval().requires_grad_(False)
    except (TypeError, RuntimeError) as error:
        raise DemurError(
            f"The network cannot be copied to the CPU for inference ({first_line(error)})."
        ) from error
    for module in own.modules():
        if isinstance(module, nn.DataParallel):
            module.device_ids = []  # it then calls its module, on whatever device that is
        elif _is_compiled(module):
            module.forward = unwrapped(module).__call__
    return own


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def _check_usable(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "range_constraints"):
            raise DemurError(
                "demur cannot read the features inside a TorchScript or torch.export network. Give "
                "the torch.nn.Module that it was made from, with its state_dict loaded."
            )
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise DemurError("The network has lazy layers. Run it on one batch first.")
        if ".quantized" in type(module).__module__:
            raise DemurError("demur cannot store a quantized network. Give the float one.")

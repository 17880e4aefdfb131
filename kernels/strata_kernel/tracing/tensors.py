"""Pickling PyTorch tensors so that views, gradients and shared parameters survive a load.

PyTorch's own pickle copies the storage for each tensor, and names it by its address.
"""

from __future__ import annotations

import pickle
import sys
from typing import Any

from strata_kernel.tracing import restore


def is_ordinary(tensor: Any) -> bool:
    """Whether it is no more than a strided view of a storage."""
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return not (is_special or tensor.is_conj() or tensor.is_neg())


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or getattr(tensor, "_post_accumulate_grad_hooks", None))


def leaves_of(tensor: Any) -> list[Any]:
    """The tensors whose gradients `backward` on this one would change. None, once it has run."""
    nodes, leaves = list(filter(None, [tensor.grad_fn])), []
    seen = set(nodes)
    for node in nodes:
        if _is_spent(node):
            return []
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return leaves


def _is_spent(node: Any) -> bool:
    try:
        for name in dir(type(node)):
            if name.startswith("_saved_"):
                getattr(node, name)
    except RuntimeError:
        return True
    return False


def reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    made_by = tensor.grad_fn and type(tensor.grad_fn).__name__
    layout = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    arguments = (type(tensor), tensor.untyped_storage(), tensor.dtype, layout)
    state = dict(vars(tensor))
    if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
        state["grad"] = tensor.grad
    history = (tensor.requires_grad, made_by)
    return restore.tensor, (*arguments, *history), state or None, None, None, restore.set_attributes


def reduce_storage(storage: Any) -> tuple[Any, ...]:
    import ctypes

    # Not by `numpy()`, which would make the storage impossible to resize from then on.
    local = storage.cpu()
    memory: Any = (ctypes.c_char * local.nbytes()).from_address(local.data_ptr())
    memory.owner = local
    return restore.tensor_storage, (pickle.PickleBuffer(memory), str(storage.device))


def span_of(storage: Any) -> range:
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

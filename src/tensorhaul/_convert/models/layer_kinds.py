"""Tells a layer that only applies its weight from one that does more, such as a norm afterwards.

PEFT adds an update to a layer's output. That equals a change of its weight only for the first kind.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_KINDS = (torch.nn.Linear, torch.nn.Embedding)
_MOVES = {"t", "transpose", "permute", "view", "_unsafe_view", "expand", "clone", "_to_copy"}
_MOVES |= {"alias", "detach", "squeeze", "unsqueeze", "lift_fresh"}
_OF_A_LINEAR = {"mm", "bmm", "addmm", "add", "add_"}


class _Operations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def does_more(layer: Any) -> bool:
    kind = next((kind for kind in _KINDS if isinstance(layer, kind)), None)
    if kind is None or type(layer).forward is kind.forward:
        return False
    if kind is torch.nn.Linear:
        inputs = torch.empty(2, layer.in_features, dtype=layer.weight.dtype, device="meta")
        expected = _OF_A_LINEAR
    else:
        inputs = torch.empty(1, 2, dtype=torch.long, device="meta")
        # PEFT scales its update by an `embed_scale` too.
        expected = {"embedding", "mul"} if hasattr(layer, "embed_scale") else {"embedding"}
    try:
        with torch.no_grad(), _Operations() as operations:
            layer(inputs)
    except Exception:  # it takes other inputs, or looks at their values
        return True
    return not operations.names <= expected | _MOVES

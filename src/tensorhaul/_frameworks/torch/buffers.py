"""Gives values to the meta buffers that checkpoints leave out, such as rotary frequencies.

Only the model knows them: `_init_weights` is transformers' convention, and `reset_parameters` is
torch's. Both also randomise weights, so they run while the model holds stand-ins for its tensors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tensorhaul._common.values.tensors import Tensor

_Path = tuple[Any, ...]  # modules, from the root down
_Call = Callable[[], object]  # an initialiser, with its arguments
_Values = dict[int, Tensor | None]  # by the id of a meta buffer; None if its value is not certain


class _Slot(NamedTuple):
    """A non-persistent meta buffer, and where the model keeps it."""

    path: _Path
    name: str
    buffer: Tensor

    @property
    def table(self) -> dict[str, Tensor]:
        buffers: dict[str, Tensor] = self.path[-1]._buffers
        return buffers


def compute_buffers(root: Any, stored: set[int], device: Any) -> None:
    """Fill the buffers whose values the initialisers determine, except those with `stored` ids."""
    slots = [slot for slot in _slots((root,)) if id(slot.buffer) not in stored]
    if not slots:
        return
    values: _Values = {}
    with _stand_ins(root) as guard, torch.random.fork_rng(devices=[]):
        # transformers ends a model's construction with the nearest `_init_weights`, so that wins.
        for find_calls in (_nearest_init_weights, _reset_parameters, _outer_init_weights):
            remaining = [slot for slot in slots if id(slot.buffer) not in values]
            values |= _agreed_values(remaining, find_calls, guard)
    moved = {key: value.to(device) for key, value in values.items() if value is not None}
    for slot in slots:
        slot.table[slot.name] = moved.get(id(slot.buffer), slot.buffer)


def _slots(path: _Path) -> Iterator[_Slot]:
    module = path[-1]
    for name, buffer in module._buffers.items():
        if name in module._non_persistent_buffers_set and buffer is not None and buffer.is_meta:
            yield _Slot(path, name, buffer)
    for child in module.children():
        if child not in path:
            yield from _slots((*path, child))


def _all_init_weights(path: _Path) -> list[_Call]:
    """The `_init_weights` of each module on the path, from the root down, applied to the last."""
    owners = [module for module in path if hasattr(module, "_init_weights")]
    return [functools.partial(owner._init_weights, path[-1]) for owner in owners]


def _nearest_init_weights(path: _Path) -> list[_Call]:
    return _all_init_weights(path)[-1:]


def _outer_init_weights(path: _Path) -> list[_Call]:
    return _all_init_weights(path)[:-1]


def _reset_parameters(path: _Path) -> list[_Call]:
    module = path[-1]
    return [module.reset_parameters] if hasattr(module, "reset_parameters") else []


def _agreed_values(
    slots: Sequence[_Slot], find_calls: Callable[[_Path], list[_Call]], guard: "_WriteGuard"
) -> _Values:
    """The values that initialisers write. Where two disagree, the value is not certain.

    It initialises each buffer's module, and those above it, since a parent may fill its child.
    """
    paths: dict[int, _Path] = {}  # by the id of a module
    slots_below: dict[int, list[_Slot]] = {}
    for slot in slots:
        for depth, module in enumerate(slot.path, 1):
            paths.setdefault(id(module), slot.path[:depth])
            slots_below.setdefault(id(module), []).append(slot)
    values: _Values = {}
    for module_id, path in paths.items():
        for call in find_calls(path):
            written = _written_values(call, slots_below[module_id], guard)
            for key, value in written.items():
                earlier = values.get(key, value)
                values[key] = value if _same(earlier, value) else None
    return values


def _written_values(call: _Call, slots: Sequence[_Slot], guard: "_WriteGuard") -> _Values:
    """What one initialiser writes, for the buffers that it touches.

    It runs from zeros and from ones: random values and partial writes then come out different.
    """
    from_zeros, zeros_ended = _run(call, slots, start=0, guard=guard)
    from_ones, ones_ended = _run(call, slots, start=1, guard=guard)
    values: _Values = {}
    for slot, first, second in zip(slots, from_zeros, from_ones, strict=True):
        if _same(first, second):
            values[id(slot.buffer)] = first if zeros_ended and ones_ended else None
            continue
        is_untouched = _same(first, _blank(slot, 0)) and _same(second, _blank(slot, 1))
        if not is_untouched:
            values[id(slot.buffer)] = None
    return values


def _run(
    call: _Call, slots: Sequence[_Slot], start: int, guard: "_WriteGuard"
) -> tuple[list[Tensor | None], bool]:
    """What the call leaves in buffers that begin full of `start`, and whether it ran to its end."""
    stand_ins = [slot.table[slot.name] for slot in slots]
    for slot in slots:
        slot.table[slot.name] = _blank(slot, start)
    ended = False
    # Whatever an initialiser raises, the checkpoint's tensors can still be loaded.
    with contextlib.suppress(Exception), torch.device("cpu"), torch.no_grad(), guard:
        call()
        ended = True
    results = [_result(slot) for slot in slots]
    for slot, stand_in in zip(slots, stand_ins, strict=True):
        slot.table[slot.name] = stand_in
    return results, ended


def _result(slot: _Slot) -> Tensor | None:
    """A copy of what is in the slot now, if it can stand for the buffer.

    An initialiser may have assigned a new tensor, of any kind, instead of filling the blank.
    """
    tensor = slot.table.get(slot.name)
    declared = slot.buffer
    if tensor is None or tensor.is_meta or tensor.layout is not torch.strided:
        return None
    if tensor.shape != declared.shape:
        return None
    return tensor.detach().to("cpu", declared.dtype).clone(memory_format=torch.contiguous_format)


def _blank(slot: _Slot, value: int) -> Tensor:
    dtype = slot.buffer.dtype
    carrier = torch.uint8 if dtype.itemsize == 1 else dtype  # not every small float can be filled
    return torch.full(slot.buffer.shape, value, dtype=carrier, device="cpu").view(dtype)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether both are there, and equal bit for bit."""
    if first is None or second is None:
        return False
    return bool(torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8)))


@contextlib.contextmanager
def _stand_ins(root: Any) -> Iterator["_WriteGuard"]:
    """Swap the model's tensors for meta ones; afterwards, undo whatever was assigned to it."""
    originals = [(module, dict(vars(module))) for module in root.modules()]
    guard = _WriteGuard([*root.parameters(), *root.buffers()])
    try:
        for module, _ in originals:
            vars(module).update(
                _parameters={name: _stand_in(t) for name, t in module._parameters.items()},
                _buffers={name: _stand_in(t) for name, t in module._buffers.items()},
                _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
                _modules=dict(module._modules.items()),
            )
        yield guard
    finally:
        for module, attributes in originals:
            vars(module).clear()
            vars(module).update(attributes)


def _stand_in(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    dtype = torch.float32 if tensor.is_quantized else tensor.dtype
    shape = (0,) if is_lazy(tensor) else tensor.shape
    empty = torch.empty(shape, dtype=dtype, device="meta")
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(empty, tensor.requires_grad)
    return empty


class _WriteGuard(TorchDispatchMode):  # type: ignore[misc]
    """Stops the writes that stand-ins alone do not make harmless.

    An initialiser can still reach a real weight through a list or a closure. And torch lets
    `real.mul_(meta)` pass as if it had been done, which would leave a buffer half computed.
    """

    def __init__(self, protected: Sequence[Tensor]) -> None:
        super().__init__()
        self._protected = {_storage_of(tensor) for tensor in protected} - {None}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        declared = operator._schema.arguments
        names = [argument.name for argument in declared]
        given = dict(zip(names, args, strict=False)) | kwargs
        written = [given.get(argument.name) for argument in declared if _is_written(argument)]
        real = [tensor for tensor in _tensors_in(written) if not tensor.is_meta]
        if any(_storage_of(tensor) in self._protected for tensor in real):
            raise RuntimeError("an initialiser may not change the model's own tensors")
        if real and any(tensor.is_meta for tensor in _tensors_in(given)):
            raise RuntimeError("a meta tensor has no values to compute with")
        return operator(*args, **kwargs)


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


def _tensors_in(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _storage_of(tensor: Tensor) -> int | None:
    if tensor.layout is not torch.strided or is_lazy(tensor):
        return None
    return int(tensor.untyped_storage()._cdata)

"""JAX's arrays and shardings."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.experimental
import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import warn
from tensorhaul._common.values.dtypes import NUMPY, DType
from tensorhaul._common.values.tensors import (
    Box,
    Bytes,
    Shape,
    Tensor,
    blocks,
    box_of,
    index_in,
    overlap,
)
from tensorhaul._frameworks.base import (
    WHOLE_BYTES,
    Device,
    LocalShard,
    Sharding,
    Spread,
    as_numpy,
    no_code_for,
    no_such_device,
    numpy_dtype,
    parse_device,
)
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._frameworks.jax import models
from tensorhaul._frameworks.roles import Model
from tensorhaul._frameworks.training import TrainingFramework, unknown_kind

_NARROW = {DType.I64: DType.I32, DType.U64: DType.U32, DType.F64: DType.F32}
_X64 = 'call jax.config.update("jax_enable_x64", True) or set JAX_ENABLE_X64=1'

# The corner is an argument, so one program serves all blocks of one size.
_cut = jax.jit(jax.lax.dynamic_slice, static_argnums=2)


def _array(memory: Bytes, offset: int, dtype: DType, shape: Shape) -> NDArray[Any]:
    """The values as JAX will hold them. Left to itself, it narrows 64-bit values silently."""
    array = as_numpy(memory, offset, dtype, shape)
    if dtype not in _NARROW or jax.config.jax_enable_x64:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(NUMPY[_NARROW[dtype]])
    if not np.array_equal(narrow, array, equal_nan=dtype is DType.F64):
        cast = ', or pass dtype="float32" to round them' if dtype is DType.F64 else ""
        raise UnsupportedError(
            f"its {dtype} values do not fit in 32 bits, and JAX has x64 turned off; {_X64}{cast}"
        )
    warn(
        f"JAX has x64 turned off, so {dtype} tensors, whose values fit, are loaded as "
        f"{_NARROW[dtype]}; to keep their dtype, {_X64}",
        UserWarning,
    )
    return narrow


class _Sharding(Sharding):
    def __init__(self, native: Any) -> None:
        self._native = native

    def __repr__(self) -> str:
        return repr(self._native)  # equal shardings let tied names stay one array

    def local_shards(self, shape: Shape) -> list[LocalShard]:
        owners = self._owners(shape)
        return [LocalShard(index, Device("jax", native=places[0])) for index, places in owners]

    def assemble(self, shards: list[Tensor], dtype: DType, shape: Shape) -> Tensor:
        arrays = []
        for shard, (_, places) in zip(shards, self._owners(shape), strict=True):
            arrays += [jax.device_put(shard, place) for place in places]
        if not arrays:  # this process holds none of it
            held = jax.dtypes.canonicalize_dtype(NUMPY[dtype])
            return jax.make_array_from_single_device_arrays(shape, self._native, [], dtype=held)
        return jax.make_array_from_single_device_arrays(shape, self._native, arrays)

    def _owners(self, shape: Shape) -> list[tuple[object, list[Any]]]:
        """Each distinct index that this process holds, with the memories that hold it."""
        native = self._native
        if _is_unreduced(native):
            raise UnsupportedError("its sharding is for partial sums; give this name another one")
        try:
            native.shard_shape(shape)
            indices = native.addressable_devices_indices_map(shape)
        except (ValueError, AssertionError, IndexError) as error:
            raise UnsupportedError(
                f"shape {shape} does not fit its sharding; give this name another one: {error}"
            ) from None
        owners: dict[str, tuple[object, list[Any]]] = {}
        for place, index in indices.items():
            memory = jax.sharding.SingleDeviceSharding(place, memory_kind=native.memory_kind)
            owners.setdefault(repr(index), (index, []))[1].append(memory)
        return list(owners.values())


def _is_unreduced(sharding: Any) -> bool:
    return bool(getattr(getattr(sharding, "spec", None), "unreduced", False))


def _is_elsewhere(tensor: Tensor) -> bool:
    """Whether it is an ordinary array, of which this process lacks a part."""
    if isinstance(tensor, jax.core.Tracer) or tensor.is_fully_addressable or tensor.is_deleted():
        return False
    is_whole_here = tensor.is_fully_replicated and tensor.sharding.addressable_devices
    if is_whole_here or _is_unreduced(tensor.sharding):
        return False
    return isinstance(tensor.dtype, np.dtype)


def _is_viewable(tensor: Tensor) -> bool:
    """Anywhere else, `asarray` makes a whole copy and leaves it attached to the array."""
    first, *others = tensor.devices()
    return not others and first.platform == "cpu" and numpy_dtype(tensor.dtype).bits >= 8


@contextlib.contextmanager
def _working_on(device: Any) -> Iterator[None]:
    """The caller's mesh would refuse work on one device, and x64 turned off would narrow it."""
    with contextlib.ExitStack() as settings:
        home = jax if hasattr(jax, "enable_x64") else jax.experimental
        settings.enter_context(home.enable_x64(True))
        if hasattr(jax, "set_mesh"):
            settings.enter_context(jax.set_mesh(jax.sharding.Mesh([device], ("only",))))
        yield


class _Shard:
    """One device's part of an array, from which blocks are copied to the host."""

    def __init__(self, data: Tensor, box: Box, largest_block: Box) -> None:
        self.box = box
        self._data = data
        self._view = np.asarray(data) if _is_viewable(data) else None
        self._cut_shape = tuple(map(min, data.shape, map(len, largest_block)))
        (self._device,) = data.devices()
        kind = self._device.default_memory().kind
        if self._device.platform != "cpu" and data.sharding.memory_kind not in (None, kind):
            # An accelerator computes, and so cuts, only in its own memory.
            with _working_on(self._device):
                own = jax.sharding.SingleDeviceSharding(self._device, memory_kind=kind)
                self._data = jax.device_put(data, own)

    def values(self, part: Box) -> NDArray[Any]:
        if self._view is not None:
            return self._view[index_in(self.box, part)]
        # Cuts have one shape, so those at the far edge begin before the part does.
        cut = tuple(
            range(min(wanted.start, held.stop - size), held.stop)[:size]
            for wanted, held, size in zip(part, self.box, self._cut_shape, strict=True)
        )
        corner = tuple(index.start for index in index_in(self.box, cut))
        with _working_on(self._device):
            values = np.asarray(_cut(self._data, corner, self._cut_shape))
        return values[index_in(cut, part)]


class Adapter(TrainingFramework):
    name = "jax"
    views_on_any_thread = True
    dtypes = frozenset(d for d in (*WHOLE_BYTES, DType.F4) if hasattr(jax.numpy, NUMPY[d].name))
    writable = False
    alignment = 64  # anything less is copied

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, jax.Array)

    def device(self, spec: object) -> Device | None:
        if spec is None:
            return None if jax.default_backend() == "cpu" else Device("default")
        if isinstance(spec, jax.sharding.Sharding):
            return Device("jax", native=spec, sharding=_Sharding(spec))
        if isinstance(spec, jax.Device):
            return Device("jax", native=spec)
        kind, index = parse_device(spec)
        try:
            return Device("jax", native=jax.local_devices(backend=kind)[index or 0])
        except (RuntimeError, IndexError):
            raise no_such_device(spec, f"JAX has {jax.local_devices()}") from None

    def wrap(self, memory: Bytes, offset: int, dtype: DType, shape: Shape) -> Tensor:
        return jax.device_put(_array(memory, offset, dtype, shape))

    def move(
        self, memory: Bytes, offset: int, dtype: DType, shape: Shape, device: Device
    ) -> Tensor:
        # Waiting keeps the host's copies from piling up behind the transfers.
        array = _array(memory, offset, dtype, shape)
        return jax.device_put(array, device.native).block_until_ready()

    def role(self, value: Any) -> Any:
        from tensorhaul._frameworks.jax import state

        return state.role(self, value)

    @property
    def convention(self) -> str:
        return "flax"

    def model(self, value: Any) -> Model | None:
        return models.model(value) if models.is_module(value) else None

    def model_holder(self, model: Any) -> FillTarget | None:
        return models.FlaxTarget(self, model) if models.is_module(model) else None

    def tree_holder(self, mapping: Any) -> FillTarget | None:
        return models.FlaxTarget(self, mapping) if models.is_tree(mapping) else None

    def layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        return models.layers(model)

    def revive(self, kind: str, value: Any) -> Any:
        if kind == "dtype":
            from tensorhaul._frameworks.jax import state

            return state.SCALAR_TYPES[value]
        if not kind.startswith("key:"):
            raise unknown_kind(self, kind)
        return jax.random.wrap_key_data(value, impl=kind.removeprefix("key:"))

    def process_count(self) -> int:
        # Asking JAX itself would start its backends, in a program that may only have imported it.
        return int(jax._src.distributed.global_state.num_processes or 1)

    def group(self, group: object) -> Any:
        if not isinstance(group, str | jax.sharding.Mesh):
            return None
        from tensorhaul._frameworks.jax.group import JaxGroup

        return JaxGroup()

    def own_group(self, tensor: Tensor) -> object:
        return self.name if _is_elsewhere(tensor) else None

    def spread(self, tensor: Tensor) -> Spread | None:
        if not _is_elsewhere(tensor):
            return None
        shape = tensor.shape
        distinct = {box_of(shard.index, shape): shard.data for shard in tensor.addressable_shards}
        parts = [(tuple(axis.start for axis in box), data) for box, data in distinct.items()]
        return Spread(numpy_dtype(tensor.dtype), shape, parts, id(tensor))

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        if not isinstance(tensor.dtype, np.dtype):
            raise no_code_for(tensor.dtype)
        if isinstance(tensor, jax.core.Tracer) or tensor.is_deleted():
            raise UnsupportedError("it is traced or was donated, and has no values")
        if _is_unreduced(tensor.sharding):
            raise UnsupportedError("it holds partial sums; reshard it first")
        if _is_elsewhere(tensor):
            raise UnsupportedError("other processes hold parts of it; gather it first")
        return numpy_dtype(tensor.dtype), tensor.shape

    def view(self, tensor: Tensor) -> NDArray[Any] | None:
        return np.asarray(tensor) if _is_viewable(tensor) else None

    def arrays(self, tensor: Tensor, limit: int) -> Iterator[NDArray[Any]]:
        if _is_viewable(tensor):
            yield from super().arrays(tensor, limit)
            return
        # Indexing the whole array is a computation on all its devices, which explicit meshes
        # and host memory refuse. So each block is put together from the shards.
        shape = tensor.shape
        largest = box_of(next(blocks(shape, limit)), shape)
        distinct = {box_of(shard.index, shape): shard.data for shard in tensor.addressable_shards}
        shards = [_Shard(data, box, largest) for box, data in distinct.items()]
        for index in blocks(shape, limit):
            box = box_of(index, shape)
            block = np.empty(tuple(map(len, box)), tensor.dtype)
            for shard in shards:
                part = overlap(box, shard.box)
                if all(part):
                    block[index_in(box, part)] = shard.values(part)
            yield block

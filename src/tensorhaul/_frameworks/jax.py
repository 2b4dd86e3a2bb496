"""JAX, and so Flax."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tensorhaul._dtypes import NUMPY, DType
from tensorhaul._frameworks.base import (
    WHOLE_BYTES,
    Device,
    Framework,
    as_numpy,
    no_code_for,
    no_such_device,
    numpy_dtype,
    parse_device,
)
from tensorhaul._tensors import Bytes, Shape, Tensor
from tensorhaul._text import warn
from tensorhaul.errors import UnsupportedError

_NARROW = {DType.I64: DType.I32, DType.U64: DType.U32, DType.F64: DType.F32}
_X64 = 'call jax.config.update("jax_enable_x64", True) or set JAX_ENABLE_X64=1'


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


def _owners(device: Device, shape: Shape) -> list[tuple[object, list[Any]]]:
    """Each distinct index that this process holds, with the devices that hold it."""
    try:
        device.native.shard_shape(shape)
        indices = device.native.addressable_devices_indices_map(shape)
    except (ValueError, AssertionError, IndexError) as error:
        raise UnsupportedError(
            f"shape {shape} does not fit its sharding; give this name another one: {error}"
        ) from None
    owners: dict[str, tuple[object, list[Any]]] = {}
    for place, index in indices.items():
        owners.setdefault(repr(index), (index, []))[1].append(place)
    return list(owners.values())


class Adapter(Framework):
    name = "jax"
    dtypes = frozenset(d for d in (*WHOLE_BYTES, DType.F4) if hasattr(jax.numpy, NUMPY[d].name))
    writable = False
    alignment = 64  # anything less is copied

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, jax.Array)

    def device(self, spec: object) -> Device | None:
        if spec is None:
            return None if jax.default_backend() == "cpu" else Device("default")
        if isinstance(spec, jax.sharding.Sharding):
            return Device("spread", native=spec)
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

    def pieces(self, device: Device, shape: Shape) -> list[tuple[object, Device]]:
        return [
            (index, Device("jax", native=places[0])) for index, places in _owners(device, shape)
        ]

    def assemble(self, pieces: list[Tensor], device: Device, dtype: DType, shape: Shape) -> Tensor:
        owners = zip(pieces, _owners(device, shape), strict=True)
        arrays = [jax.device_put(piece, place) for piece, (_, places) in owners for place in places]
        if not arrays:  # this process holds none of it
            held = jax.dtypes.canonicalize_dtype(NUMPY[dtype])
            return jax.make_array_from_single_device_arrays(shape, device.native, [], dtype=held)
        return jax.make_array_from_single_device_arrays(shape, device.native, arrays)

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        if not isinstance(tensor.dtype, np.dtype):
            raise no_code_for(tensor.dtype)
        if isinstance(tensor, jax.core.Tracer) or tensor.is_deleted():
            raise UnsupportedError("it is traced or was donated, and has no values")
        if not (tensor.is_fully_addressable or tensor.is_fully_replicated):
            raise UnsupportedError("other processes hold parts of it; gather it first")
        return numpy_dtype(tensor.dtype), tensor.shape

    def view(self, tensor: Tensor) -> NDArray[Any] | None:
        # Anywhere else, `asarray` makes a whole copy and leaves it attached to the array.
        first, *others = tensor.devices()
        return None if others or first.platform != "cpu" else np.asarray(tensor)

    def fetch(self, tensor: Tensor, index: tuple[int | slice, ...]) -> NDArray[Any]:
        if tensor.is_fully_replicated:
            tensor = tensor.addressable_data(0)
        return np.asarray(tensor[index] if index else tensor.copy())

"""All of JAX's processes. Small messages go through its coordinator, and data through XLA."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tensorhaul._common.values.tensors import Tensor
from tensorhaul._frameworks import numpy
from tensorhaul._frameworks.base import Device
from tensorhaul._frameworks.groups import Collective, Group

_TIMEOUT_SECONDS = 1800
_POLL_MILLISECONDS = 1000
_steps: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)  # by channel


class JaxGroup(Group):
    device = vote_device = None
    pads = True
    sends_data_beside = False  # all processes must start XLA's collectives in one order

    def __init__(self, channel: str = "caller") -> None:
        self.framework = numpy.Adapter()
        self._channel = channel
        self.index = jax.process_index()
        self.size = jax.process_count()

    def beside(self, use: str, agree: Callable[[int], int]) -> Group:
        return JaxGroup(use)

    def prefer(self, device: Device | None) -> None:
        pass

    def all_gather(self, mine: Tensor) -> Collective:
        def key(step: int, rank: int) -> str:
            return f"tensorhaul/{self._channel}/{step}/{rank}"

        def gather() -> Sequence[Tensor]:
            client = distributed.global_state.client
            step = next(_steps[self._channel])
            client.key_value_set_bytes(key(step, self.index), mine.tobytes())
            rows = [_awaited(client, key(step, rank)) for rank in range(self.size)]
            if step:  # all have read the one before, since all have come to this one
                client.key_value_delete(key(step - 1, self.index))
            return [np.frombuffer(row, np.uint8) for row in rows]

        return gather if self.size > 1 else lambda: [mine]

    def all_to_all(
        self, mine: Tensor, sent: Sequence[int], received: Sequence[int], widest: Sequence[int]
    ) -> Collective:
        width = 1 << (max(1, *widest) - 1).bit_length()  # each width is compiled for
        rows = np.empty((self.size, width), np.uint8)
        starts = itertools.accumulate(sent, initial=0)
        for row, start, count in zip(rows, starts, sent, strict=False):
            row[:count] = mine[start : start + count]

        def exchange() -> Sequence[Tensor]:
            sharding, swap = _swapper()
            with jax.set_mesh(sharding.mesh):
                whole = jax.make_array_from_process_local_data(sharding, rows)
                return list(np.asarray(swap(whole).addressable_data(0)))

        return exchange


def _awaited(client: Any, key: str) -> bytes:
    """A key's value, awaited in short waits, so that Ctrl-C is heard."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            return bytes(client.blocking_key_value_get_bytes(key, _POLL_MILLISECONDS))
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error) or time.monotonic() > deadline:
                raise


@functools.cache
def _swapper() -> tuple[Any, Any]:
    """A sharding over the first device of each process, and the all-to-all for it."""
    firsts = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(np.array(firsts), ("rank",))
    spec = PartitionSpec("rank")
    swap = functools.partial(jax.lax.all_to_all, axis_name="rank", split_axis=0, concat_axis=0)
    mapped = jax.shard_map(swap, mesh=mesh, in_specs=spec, out_specs=spec)
    return NamedSharding(mesh, spec), jax.jit(mapped)

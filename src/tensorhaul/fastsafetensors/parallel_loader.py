"""`ParallelLoader`: every tensor on every rank, in bounded memory."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorhaul._engine import progress as _progress
from tensorhaul.fastsafetensors._loader import SafeTensorsFileLoader

__all__ = ["ParallelLoader"]


class ParallelLoader:
    """`max_batch_bytes` or `device_memory_budget` bounds what is read ahead."""

    def __init__(
        self,
        pg: Any,
        hf_weights_files: Sequence[Any],
        max_concurrent_producers: int = 1,
        queue_size: int = 0,
        use_tqdm_on_load: bool = True,
        device: Any = "cpu",
        bbuf_size_kb: int = 16384,
        max_threads: int = 16,
        nogds: bool = False,
        set_numa: bool = True,
        debug_log: bool = False,
        framework: str = "pytorch",
        tensor_filter: Callable[[str], bool] | None = None,
        all_local: bool = False,
        max_batch_bytes: int | None = None,
        use_chunk_budget_as_allocation_size: bool = False,
        device_memory_budget: int | None = None,
        accumulate_resident: bool = True,
        resident_tensor: Any = None,
        use_fgds: bool = False,
        broadcast_run_bytes: int = 16 << 20,
        broadcast_run_tensors: int = 64,
        overlap_io: bool = True,
        borrowed_tensors: bool = False,
        **kwargs: Any,
    ) -> None:
        self.loader = SafeTensorsFileLoader(None if all_local else pg, device, framework=framework)
        self.loader.set_tensor_filter(tensor_filter)
        self._paths = [os.fsdecode(path) for path in hf_weights_files]
        limits = (max_batch_bytes, device_memory_budget, 1 << 30)
        self._budget = min(limit for limit in limits if isinstance(limit, int))
        self._progress = bool(use_tqdm_on_load)

    def iterate_weights(self) -> Iterator[tuple[str, Any]]:
        loader, setup = self.loader, self.loader._setup
        with contextlib.closing(loader):
            with setup.members.together():
                loader.add_filenames({0: self._paths})
                reader = setup.reader(loader._catalog(unique=False), None, None)
                wants = reader.wants(loader._infos(self._paths))
            reader.agree(wants, self._budget)
            with (
                _progress.metering(
                    self._progress, sum(want.stored for want in wants), "Loading"
                ) as meter,
                contextlib.closing(reader.stream(wants, self._budget, meter)) as tensors,
            ):
                for want in wants:
                    yield want.info.name, next(tensors)

    def close(self) -> None:
        self.loader.close()

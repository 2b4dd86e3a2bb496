"""`ParallelLoader`: every tensor on every rank, in bounded memory."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from tensorhaul._common.runtime.interrupts import safe_to_drop as _safe_to_drop
from tensorhaul.fastsafetensors._loader import SafeTensorsFileLoader

__all__ = ["ParallelLoader"]


class ParallelLoader:
    """Streams several files onto one device. Arguments that are not listed here are not used.

    Args:
        pg: A torch or Paddle process group, a `SingleGroup`, or None.
        hf_weights_files: The paths.
        use_tqdm_on_load: Whether to show a progress bar.
        device: Where the tensors go.
        framework: "pytorch" or "paddle".
        tensor_filter: Loads only the names for which it is true.
        all_local: Whether this rank reads alone, without `pg`.
        max_batch_bytes: A bound on what is read ahead.
        device_memory_budget: Another such bound.
    """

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
        """Every `(name, tensor)`, file by file. With a group, all its ranks iterate together."""
        return _safe_to_drop(self._weights())

    def _weights(self) -> Generator[tuple[str, Any], None, None]:
        with contextlib.closing(self.loader) as loader:
            with loader._setup.ranks.together():
                loader.add_filenames({0: self._paths})
                session = loader._setup.session(loader._catalog(unique=False))
                requests = session.requests(loader._tensors(self._paths))
            yield from session.stream(requests, self._budget, self._progress)

    def close(self) -> None:
        """Let go of the files."""
        self.loader.close()

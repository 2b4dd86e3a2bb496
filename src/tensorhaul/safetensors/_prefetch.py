"""`safe_open.prefetch`, from safetensors 0.9."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Self

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.runtime.interrupts import Thread
from tensorhaul._common.runtime.process import OneProcess
from tensorhaul._common.values.tensors import Tensor
from tensorhaul._read.request import TensorRequest
from tensorhaul._read.session import LoadSession
from tensorhaul.safetensors._errors import failure

_AHEAD = 512 << 20


class _Load:
    """What the thread holds, so that dropping the loader can stop it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.ready: dict[str, Tensor] = {}
        self.error: BaseException | None = None

    def run(
        self, session: LoadSession, requests: list[TensorRequest], owner: "weakref.ref[object]"
    ) -> None:
        try:
            with (
                cancellation.when(lambda: owner() is None),
                contextlib.closing(session.stream(requests, _AHEAD)) as tensors,
            ):
                for name, tensor in tensors:
                    cancellation.check()
                    with self.changed:
                        if self.error is not None:
                            return
                        self.ready[name] = tensor
                        self.changed.notify_all()
        except BaseException as error:
            self.stop(error.with_traceback(None))

    def stop(self, error: BaseException) -> None:
        with self.changed:
            self.error = self.error or error
            self.changed.notify_all()


class PrefetchLoader:
    """A file's tensors, loading in the background. Each is handed out once."""

    def __init__(self, session: LoadSession, requests: list[TensorRequest]) -> None:
        self._names = [request.tensor.name for request in requests]
        self._left = set(self._names)
        self._load = _Load()
        self._process = OneProcess()
        self._framework = session.options.framework
        self._thread = Thread(
            functools.partial(self._load.run, session, requests, weakref.ref(self))
        )
        self._thread.start()

    def names(self) -> list[str]:
        """The plan's names, in the order that they are loaded in."""
        return list(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def take(self, name: str) -> Tensor:
        """The tensor, once it has landed."""
        if not self._process.is_current():
            raise failure(
                "the loader was made before a fork; call `prefetch` again in this process"
            )
        load = self._load
        with load.changed:
            if name not in self._left:
                cause = "was already taken" if name in self._names else "is not in the plan"
                raise failure(f"Tensor {name!r} {cause}")
            self._left.remove(name)
            load.changed.wait_for(lambda: name in load.ready or load.error is not None)
            if name not in load.ready:
                raise failure(f"Cannot take {name!r}: {load.error}") from load.error
            tensor = load.ready.pop(name)
        self._framework.hand_over(tensor)
        return tensor

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.take(name)) for name in self._names if name in self._left)

    def close(self) -> None:
        """Stop loading, and free what was not taken."""
        if self._process.is_current():  # in a forked child, the lock's holder may be gone
            self._load.stop(failure("the loader is closed"))
            self._thread.join()
        self._load.ready.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

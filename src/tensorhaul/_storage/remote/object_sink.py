"""One file of a save, on its way into a bucket."""

from collections.abc import Callable

from tensorhaul._storage.remote import faults, upload
from tensorhaul._storage.remote.remote_folder import RemoteFolder
from tensorhaul._storage.remote.requesting import retried
from tensorhaul._storage.sinks import BytesSink, Sink

_LARGEST_COPY = {"s3": 5 << 30, "az": 0}  # Azure may go on copying after it has answered


class ObjectSink(Sink):
    """A small file waits in memory, to go in one request. A large one is sent in parts."""

    any_thread = True

    def __init__(self, folder: RemoteFolder, name: str, shown: str, room: int) -> None:
        """`room` is for the parts that are under way."""
        self.name = name
        self.sink: Sink = BytesSink()
        self.detour: str | None = None  # where a large one goes first, if it must replace nothing
        self.is_held = False  # whether the destination closes it, once it has published
        self._folder = folder
        self._shown = shown
        self._room = room
        self._write_again: Callable[[], None] | None = None
        self._fault: faults.PassingError | None = None  # what ended the current upload

    def allow_restart(self, write_again: Callable[[], None]) -> None:
        self._write_again = write_again

    def reserve(self, nbytes: int) -> None:
        largest_copy = _LARGEST_COPY.get(self._folder.name[:2], nbytes)
        if nbytes <= upload.PART or nbytes > largest_copy:
            self.detour = None
        if nbytes > upload.PART:
            place = self._folder.location(self.detour or self.name)
            self.sink = upload.Upload(place, self._shown, self._room, nbytes)

    def write(self, data: memoryview) -> None:
        if self._fault is None:
            try:
                self.sink.write(data)
            except faults.PassingError as fault:
                self._note(fault)

    def commit(self) -> None:
        """Complete the upload. obstore cannot resume one, so another try starts from the top."""
        is_first = True

        def attempt() -> None:
            nonlocal is_first
            if not is_first and self._write_again is not None:
                self._fault = None
                self._write_again()
            is_first = False
            if self._fault is None:
                try:
                    self.sink.commit()
                except faults.PassingError as fault:
                    self._note(fault)
            if self._fault is not None:
                raise self._fault

        retried(attempt)

    def close(self) -> None:
        if not self.is_held:
            self.release()

    def release(self) -> None:
        """End the upload, and let go of the tensors."""
        self._write_again = None
        self.sink.close()

    def _note(self, fault: faults.PassingError) -> None:
        """Keep a fault for `commit` to ride out, or raise it if the file cannot be made again."""
        if self._write_again is None:
            raise fault.final from None
        self._fault = fault

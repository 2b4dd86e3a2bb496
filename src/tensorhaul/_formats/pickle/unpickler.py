"""A pickle reader that imports and calls nothing that a file names.

Globals are looked up in a fixed table of our own inert stand-ins. Long payloads are skipped
and only their place is noted, so tensors are listed without reading their data.
"""

import pickle as op  # for the names of opcodes alone
import struct
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from tensorhaul._common.errors import Error, Fault, FormatError
from tensorhaul._common.host_memory import paused_collector
from tensorhaul._common.messages import quote
from tensorhaul._formats.base import bad_file
from tensorhaul._formats.diagnosis import diagnose
from tensorhaul._formats.stored_tensor import ByteSource

MAX_OPCODES = 8_000_000
LONG_TEXT = 16 << 10
_WINDOW = 4096
_SIMPLE = (str, int, float, bool, type(None))


class Blob(msgspec.Struct, frozen=True):
    """Bytes in the file. With `text`, they are UTF-8 whose characters each stand for a byte."""

    offset: int
    length: int
    text: bool = False


class Global(msgspec.Struct, frozen=True):
    """An allowed name: our own function to `call` in its place, or a `value` that it means."""

    name: str
    call: Callable[..., Any] | None = None
    value: Any = None


class Buildable:
    """A stand-in that takes its state from a BUILD opcode."""

    def build(self, state: Any) -> None:
        raise NotImplementedError


class Unpickler:
    def __init__(
        self,
        reader: ByteSource,
        allowed: Mapping[str, Global],
        start: int = 0,
        end: int | None = None,
        persistent: Callable[[Any], Any] | None = None,
        inline: bool = False,
    ) -> None:
        """`inline` reads payloads, for a pickle whose bytes are not the file's."""
        self._inline = inline
        self.position, self.opcodes = start, 0
        self._reader, self._allowed, self._persistent = reader, allowed, persistent
        self._end = (reader.size or 0) if end is None else end
        self._window, self._window_start = b"", 0

    def load(self) -> Any:
        """The next pickle's object."""
        start = self.position
        try:
            with paused_collector(self._end - start > 1 << 20):
                return self._run()
        except Error:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = None if self.opcodes > 2 else diagnose(self._reader.read(start, 4096))
            place = f"the pickle is not valid near byte {self.position}: {quote(str(error))}."
            raise self._bad(cause or f"{place} Check the format, or download it again.") from None

    def _bad(self, cause: str) -> FormatError:
        return bad_file(self._reader.name, cause)

    def _skip(self, length: int) -> int:
        start, self.position = self.position, self.position + length
        if length < 0 or self.position > self._end:
            cause = f"the file is cut off: its pickle needs byte {self.position} of {self._end}."
            known = None if self.opcodes > 2 else diagnose(self._reader.read(0, 4096))
            raise self._bad(known or f"{cause} Download it again.")
        return start

    def _take(self, length: int) -> bytes:
        at = self.position - self._window_start
        if at + length <= len(self._window):
            self.position += length
            return self._window[at : at + length]
        # The window grows while the pickle is dense, and starts small after a payload.
        size = min(2 * len(self._window), 1 << 20) if at <= len(self._window) else 0
        start = self._window_start = self._skip(length)
        self._window = self._reader.read(start, min(max(length, size, _WINDOW), self._end - start))
        if len(self._window) < length:
            raise self._bad("the file was shortened while it was read. Load it again.")
        return self._window[:length]

    def _number(self, width: int, signed: bool = False) -> int:
        return int.from_bytes(self._take(width), "little", signed=signed)

    def _line(self) -> str:
        line = b""
        while (byte := self._take(1)) != b"\n":
            line += byte
            if len(line) > 300:
                raise ValueError("a name is too long")
        return line.decode()

    def _text(self, length: int, encoding: str) -> str | Blob:
        if length >= LONG_TEXT and not self._inline:
            return Blob(self._skip(length), length, encoding == "utf-8")
        return self._take(length).decode(encoding)

    def _global(self, module: Any, name: Any) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a global's name is not text")
        found = self._allowed.get(f"{module}.{name}")
        if found is None:
            raise bad_file(
                self._reader.name,
                f"its pickle names {quote(f'{module}.{name}')}, which is not a tensor or a plain "
                "value, and nothing in a file is ever run. If you trust the file, load it with "
                "its framework and save only its state dict.",
                Fault.NOT_DAMAGE,
            )
        return found

    def _run(self) -> Any:
        stack: list[Any] = []
        marked: list[list[Any]] = []
        memo: dict[int, Any] = {}
        while self.opcodes < MAX_OPCODES:
            self.opcodes += 1
            at = self.position - self._window_start
            if code := self._window[at : at + 1]:  # as `_take` does, without the call
                self.position += 1
            else:
                code = self._take(1)
            if code in _WIDTHS:
                kind, width = _WIDTHS[code]
                number = self._number(width, signed=code == op.BININT)
                if kind == "put":
                    memo[number] = stack[-1]
                elif kind == "get":
                    stack.append(memo[number])
                elif kind != "ignore":
                    stack.append(self._sized(kind, number))
            elif code == op.MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code]())
            elif code == op.MARK:
                marked.append(stack)
                stack = []
            elif code in _TO_THE_MARK:
                items, stack = stack, marked.pop()
                _collect(code, items, stack)
            elif code == op.STOP:
                return stack.pop()
            else:
                self._step(code, stack)
        raise self._bad(f"its pickle is over the limit of {MAX_OPCODES} opcodes.")

    def _sized(self, kind: str, number: int) -> Any:
        if kind == "int":
            return number
        if kind == "long":
            return self._number(number, signed=True)
        if kind == "bytes":
            return (
                self._text(number, "latin-1") if self._inline else Blob(self._skip(number), number)
            )
        return self._text(number, kind)

    def _step(self, code: bytes, stack: list[Any]) -> None:
        if code in _SHORT_TUPLES:
            items = [stack.pop() for _ in range(_SHORT_TUPLES[code])]
            stack.append(tuple(reversed(items)))
        elif code in (op.REDUCE, op.NEWOBJ):
            arguments, function = stack.pop(), stack.pop()
            if type(function) is not Global or not function.call or type(arguments) is not tuple:
                raise TypeError("it calls something that cannot be called")
            stack.append(function.call(*arguments))
        elif code == op.APPEND:
            _collect(op.APPENDS, [stack.pop()], stack)
        elif code == op.SETITEM:
            _collect(op.SETITEMS, [stack.pop(-2), stack.pop()], stack)
        elif code == op.BUILD:
            state = stack.pop()
            if isinstance(stack[-1], Buildable):
                stack[-1].build(state)
            elif type(stack[-1]) is not dict:  # a state dict's `_metadata` is of no use here
                raise TypeError("it sets the state of something that has none")
        elif code == op.GLOBAL:
            stack.append(self._global(self._line(), self._line()))
        elif code == op.STACK_GLOBAL:
            stack.append(self._global(stack.pop(-2), stack.pop()))
        elif code == op.INST:
            self._global(self._line(), self._line())
            raise ValueError("protocols 0 and 1 are not read")
        elif code == op.BINPERSID and self._persistent is not None:
            stack.append(self._persistent(stack.pop()))
        elif code == op.BINFLOAT:
            stack.append(struct.unpack(">d", self._take(8))[0])
        elif code == op.POP:
            stack.pop()
        else:
            raise ValueError(f"opcode {code!r} is not one that checkpoints use")


_SHORT_TUPLES = {op.TUPLE1: 1, op.TUPLE2: 2, op.TUPLE3: 3}
_TO_THE_MARK = {op.TUPLE, op.APPENDS, op.SETITEMS, op.ADDITEMS, op.FROZENSET, op.POP_MARK}
# Opcodes followed by an integer: what it is for, and its width.
_WIDTHS = {
    op.PROTO: ("ignore", 1),
    op.FRAME: ("ignore", 8),
    op.BINPUT: ("put", 1),
    op.LONG_BINPUT: ("put", 4),
    op.BINGET: ("get", 1),
    op.LONG_BINGET: ("get", 4),
    op.BININT1: ("int", 1),
    op.BININT2: ("int", 2),
    op.BININT: ("int", 4),
    op.LONG1: ("long", 1),
    op.SHORT_BINUNICODE: ("utf-8", 1),
    op.BINUNICODE: ("utf-8", 4),
    op.BINUNICODE8: ("utf-8", 8),
    op.SHORT_BINSTRING: ("latin-1", 1),
    op.BINSTRING: ("latin-1", 4),
    op.SHORT_BINBYTES: ("bytes", 1),
    op.BINBYTES: ("bytes", 4),
    op.BINBYTES8: ("bytes", 8),
    op.BYTEARRAY8: ("bytes", 8),
}
_CONSTANTS: dict[bytes, Callable[[], Any]] = {
    op.NONE: lambda: None,
    op.NEWTRUE: lambda: True,
    op.NEWFALSE: lambda: False,
    op.EMPTY_TUPLE: tuple,
    op.EMPTY_LIST: list,
    op.EMPTY_DICT: dict,
    op.EMPTY_SET: list,  # a set's members are never hashed
}


def _collect(code: bytes, items: list[Any], stack: list[Any]) -> None:
    if code in (op.TUPLE, op.FROZENSET):
        stack.append(tuple(items))
    elif code == op.SETITEMS:
        fill(stack[-1], zip(items[::2], items[1::2], strict=True))
    elif code != op.POP_MARK:
        list.extend(stack[-1], items)


def fill(table: Any, pairs: Any) -> dict[Any, Any]:
    """Keys are kept shallow and short: hashing a deep tuple overflows the C stack."""
    if type(table) is not dict:
        raise TypeError("it sets items of something that is not a dict")
    for key, value in pairs:
        for part in key if type(key) is tuple and len(key) < 16 else (key,):
            if not isinstance(part, _SIMPLE) or (type(part) is int and abs(part) >> 60):
                raise TypeError("a dict's key is not a short plain value")
        table[key] = value
    return table

"""A pickle reader that imports and calls nothing that a file names.

Globals are looked up in a fixed table of our own inert stand-ins, and any other only records what
was done with it. Long payloads are skipped and their place is noted, so listing reads no data.
"""

import pickle as op  # for the names of opcodes alone
import struct
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from tensorhaul._common.runtime.host_memory import paused_collector
from tensorhaul._common.text.errors import Error, FormatError
from tensorhaul._common.text.messages import quote
from tensorhaul._formats.base import bad_file
from tensorhaul._formats.diagnosis import UNKNOWN, diagnose
from tensorhaul._formats.stored_tensor import ByteSource

MAX_OPCODES = 8_000_000
LONG_TEXT = 16 << 10
_WINDOW = 4096
_AHEAD = 260  # the longest opcode that is taken straight from the window
_PADDING = b"\xff" * 2 * _AHEAD  # after the end; it is no opcode
_LONGEST_INTEGER = 1024  # bytes; Python refuses to print much longer ones
_LONGEST_LINE = 4000
_AS_PICKLED = "surrogatepass"  # Python keeps the odd bytes of a file's name as lone surrogates
_SIMPLE = (str, float, bool, type(None))


class Blob(msgspec.Struct, frozen=True):
    """Bytes in the file. With `text`, they are UTF-8 whose characters each stand for a byte."""

    offset: int
    length: int
    text: bool = False

    def read_text(self, reader: ByteSource) -> str:
        data = reader.read(self.offset, self.length)
        try:
            return data.decode(errors=_AS_PICKLED)
        except UnicodeDecodeError:
            return data.decode(errors="replace")


class Global(msgspec.Struct, frozen=True):
    """A name, with our own function to `call` in its place or a `value` that it means, if any.

    A function returns `NotImplemented` for a call that it does not stand in for.
    """

    name: str
    call: Callable[..., Any] | None = None
    value: Any = None


class Placeholder(msgspec.Struct, eq=False):
    """An object of a class that we do not know: all that the pickle gave it."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: list[Any] | None = None
    pairs: dict[Any, Any] | None = None


class OddKey(msgspec.Struct, eq=False):
    """A dict's key that is not hashed by value: a deep tuple would overflow the C stack."""

    value: Any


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
        max_opcodes: int = MAX_OPCODES,
    ) -> None:
        """`inline` reads payloads, for a pickle whose bytes are not the file's."""
        self.position, self.opcodes = start, 0
        self.unknown: dict[str, Global] = {}
        self.dict_attributes: list[Any] = []  # such as a state dict's `_metadata`
        self._inline, self._max_opcodes = inline, max_opcodes
        self._reader, self._allowed, self._persistent = reader, allowed, persistent
        self._end = (reader.size or 0) if end is None else end
        self._window, self._window_start = b"", start

    def load(self) -> Any:
        """The next pickle's object."""
        start = self.position
        try:
            with paused_collector(self._end - start > 1 << 20):
                return self._run()
        except Error:
            raise
        except (
            ArithmeticError,
            AttributeError,
            EOFError,
            LookupError,
            StopIteration,
            TypeError,
            ValueError,
        ) as error:
            raise self._not_valid(start, error) from None

    def _not_valid(self, start: int, error: Exception) -> FormatError:
        first = self._reader.read(start, min(4096, max(0, self._end - start)))
        if not first.startswith(op.PROTO):
            known = diagnose(first) if first or not start else None
            if known or (not start and self.opcodes < 20):
                return self._bad(known or UNKNOWN)
        if self.position > self._end:
            cause = f"the file is cut off: its pickle needs byte {self.position} of {self._end}."
        else:
            cause = f"the pickle is damaged near byte {self.position}: {quote(str(error))}."
        return self._bad(f"{cause} Download it again.")

    def _bad(self, cause: str) -> FormatError:
        return bad_file(self._reader.name, cause)

    def _move_window(self, length: int) -> None:
        """To the position. It grows while the pickle is dense, and starts small after a payload."""
        if self.position > self._end:
            raise EOFError
        is_dense = self.position - self._window_start <= len(self._window)
        size = max(length, _WINDOW, min(2 * len(self._window), 1 << 20) * is_dense)
        size = min(size, self._end - self.position)
        window = self._reader.read(self.position, size)
        if len(window) < size:
            raise self._bad("the file was shortened while it was read. Load it again.")
        self._window = window + _PADDING if self.position + size == self._end else window
        self._window_start = self.position

    def _skip(self, length: int) -> int:
        start, self.position = self.position, self.position + length
        if self.position > self._end:
            raise EOFError
        return start

    def _take(self, length: int) -> bytes:
        at = self.position - self._window_start
        if len(self._window) - at < length <= self._end - self.position:
            self._move_window(length)
        at = self._skip(length) - self._window_start
        return self._window[at : at + length]

    def _number(self, width: int, signed: bool = False) -> int:
        return int.from_bytes(self._take(width), "little", signed=signed)

    def _line(self) -> str:
        line = b""
        while (byte := self._take(1)) != b"\n":
            line += byte
            if len(line) > _LONGEST_LINE:
                raise ValueError("a name or a number is too long")
        return line.decode()

    def _text(self, length: int, encoding: str) -> str | Blob:
        if length >= LONG_TEXT and not self._inline:
            return Blob(self._skip(length), length, encoding == "utf-8")
        return self._take(length).decode(encoding, _AS_PICKLED)

    def _global(self, module: Any, name: Any) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a global's name is not text")
        name = f"{module[:300]}.{name[:300]}"
        return self._allowed.get(name) or self.unknown.setdefault(name, Global(name))

    def _call(self, function: Any, arguments: Any) -> Any:
        if type(function) is not Global or type(arguments) is not tuple:
            if type(function) is not Placeholder:
                raise TypeError("it calls something that cannot be called")
            return Placeholder(function.name, (function, arguments))
        if function.call is not None:
            if (result := function.call(*arguments)) is not NotImplemented:
                return result
            self.unknown[function.name] = function
        return Placeholder(function.name, arguments)

    def _run(self) -> Any:
        """Frequent opcodes are spelled out here: a call for each would triple the time."""
        stack: list[Any] = []
        marked: list[list[Any]] = []
        memo: dict[int, Any] = {}
        data, base, count = self._window, self._window_start, self.opcodes
        at, last, most = self.position - base, len(data) - _AHEAD, self._max_opcodes
        try:
            while True:
                if at > last or count >= most:
                    self.position = base + at
                    if count >= most:
                        raise self._bad(f"its pickle is over the limit of {most} opcodes.")
                    self._move_window(0)
                    data, base, at = self._window, self.position, 0
                    last = len(data) - _AHEAD
                code = data[at]
                count += 1
                if code == _LONG_BINGET:
                    at += 5
                    stack.append(memo[_unsigned(data, at - 4)[0]])
                    continue
                if code == _BININT1:
                    at += 2
                    stack.append(data[at - 1])
                    continue
                if code == _BINGET:
                    at += 2
                    stack.append(memo[data[at - 1]])
                    continue
                at += 1
                if code == _MARK:
                    marked.append(stack)
                    stack = []
                elif code == _EMPTY_TUPLE:
                    stack.append(())
                elif code == _EMPTY_DICT:
                    stack.append({})
                elif code == _TUPLE1:
                    stack[-1] = (stack[-1],)
                elif code == _TUPLE2:
                    stack[-1] = stack.pop(-2), stack[-1]
                elif code in _CALLS:
                    arguments = stack.pop()
                    stack[-1] = self._call(stack[-1], arguments)
                elif code == _BUILD:
                    self._build(stack.pop(), stack[-1])
                elif code == _SETITEMS:
                    items, stack = stack, marked.pop()
                    fill(stack[-1], items)
                elif code == _BININT2:
                    at += 2
                    stack.append(data[at - 2] | data[at - 1] << 8)
                elif code == _BININT:
                    at += 4
                    stack.append(_signed(data, at - 4)[0])
                elif code == _SHORT_BINUNICODE:
                    start, at = at + 1, at + 1 + data[at]
                    stack.append(data[start:at].decode("utf-8", _AS_PICKLED))
                elif code == _LONG_BINPUT:
                    at += 4
                    memo[_unsigned(data, at - 4)[0]] = stack[-1]
                elif code == _BINPUT:
                    at += 1
                    memo[data[at - 1]] = stack[-1]
                elif code == _MEMOIZE:
                    memo[len(memo)] = stack[-1]
                elif code == _STOP:
                    return stack.pop()
                else:
                    self.position = base + at
                    try:
                        if code in _TO_THE_MARK:
                            items, stack = stack, marked.pop()
                            self._collect(data[at - 1 : at], items, stack)
                        else:
                            self._step(data[at - 1 : at], stack)
                    finally:
                        data, base = self._window, self._window_start
                        at, last = self.position - base, len(data) - _AHEAD
                    continue
                if data[at] == _MEMOIZE:  # which follows most of them
                    at, count = at + 1, count + 1
                    memo[len(memo)] = stack[-1]
        finally:
            self.position, self.opcodes = base + at, count

    def _build(self, state: Any, target: Any) -> None:
        if type(target) is Placeholder:
            target.state = state if target.state is None else [target.state, state]
        elif isinstance(target, Buildable):
            target.build(state)
        elif type(target) is dict:
            self.dict_attributes.append(state)
        else:
            raise TypeError("it sets the state of something that has none")

    def _collect(self, code: bytes, items: list[Any], stack: list[Any]) -> None:
        if code in (op.TUPLE, op.FROZENSET):
            stack.append(tuple(items))
        elif code == op.INST:
            stack.append(self._call(self._global(self._line(), self._line()), tuple(items)))
        elif code == op.OBJ:
            stack.append(self._call(items[0], tuple(items[1:])))
        elif code != op.POP_MARK:
            _extend(stack[-1], items)

    def _step(self, code: bytes, stack: list[Any]) -> None:
        if code in _CONSTANTS:
            stack.append(_CONSTANTS[code]())
        elif code in _SIZED:
            kind, width = _SIZED[code]
            stack.append(self._sized(kind, self._number(width)))
        elif code == op.TUPLE3:
            stack[-1] = stack.pop(-3), stack.pop(-2), stack[-1]
        elif code == op.BINPERSID and self._persistent is not None:
            stack.append(self._persistent(stack.pop()))
        elif code == op.APPEND:
            _extend(stack[-2], [stack.pop()])
        elif code == op.SETITEM:
            fill(stack[-3], [stack.pop(-2), stack.pop()])
        elif code == op.GLOBAL:
            stack.append(self._global(self._line(), self._line()))
        elif code == op.STACK_GLOBAL:
            stack.append(self._global(stack.pop(-2), stack.pop()))
        elif code == op.BINFLOAT:
            stack.append(struct.unpack(">d", self._take(8))[0])
        elif code in (op.PROTO, op.FRAME):
            self._skip(1 if code == op.PROTO else 8)
        elif code == op.POP:
            stack.pop()
        elif code in (op.INT, op.LONG):
            digits = self._line().removesuffix("L")
            stack.append(digits == "01" if digits in ("00", "01") else int(digits))
        elif code == op.NEWOBJ_EX:
            keywords, arguments = stack.pop(), stack.pop()
            stack[-1] = Placeholder(stack[-1].name, (arguments, keywords))
        elif code == op.BINPERSID:  # something that its writer keeps elsewhere
            stack[-1] = self._call(self._global("pickle", "persistent_id"), (stack[-1],))
        elif code != op.READONLY_BUFFER:
            raise ValueError(f"opcode {code!r} is not one of protocols 1 to 5")

    def _sized(self, kind: str, number: int) -> Any:
        if kind == "extension":
            return self._global("copyreg", f"extension {number}")
        if kind == "long" and number <= _LONGEST_INTEGER:
            return self._number(number, signed=True)
        if kind in ("bytes", "long"):
            return (
                self._text(number, "latin-1") if self._inline else Blob(self._skip(number), number)
            )
        return self._text(number, kind)


(_MEMOIZE,), (_BINGET,), (_LONG_BINGET,) = op.MEMOIZE, op.BINGET, op.LONG_BINGET
(_BINPUT,), (_LONG_BINPUT,), (_MARK,), (_STOP,) = op.BINPUT, op.LONG_BINPUT, op.MARK, op.STOP
(_BININT1,), (_BININT2,), (_BININT,) = op.BININT1, op.BININT2, op.BININT
(_EMPTY_DICT,), (_SETITEMS,), (_BUILD,) = op.EMPTY_DICT, op.SETITEMS, op.BUILD
(_EMPTY_TUPLE,), (_TUPLE1,), (_TUPLE2,) = op.EMPTY_TUPLE, op.TUPLE1, op.TUPLE2
(_SHORT_BINUNICODE,) = op.SHORT_BINUNICODE
_CALLS = frozenset(op.REDUCE + op.NEWOBJ)
_TO_THE_MARK = frozenset(
    op.TUPLE + op.APPENDS + op.ADDITEMS + op.FROZENSET + op.POP_MARK + op.INST + op.OBJ
)
_signed, _unsigned = struct.Struct("<i").unpack_from, struct.Struct("<I").unpack_from
# Opcodes followed by a length or a number: what it is for, and its width.
_SIZED = {
    op.LONG1: ("long", 1),
    op.LONG4: ("long", 4),
    op.BINUNICODE: ("utf-8", 4),
    op.BINUNICODE8: ("utf-8", 8),
    op.SHORT_BINSTRING: ("latin-1", 1),
    op.BINSTRING: ("latin-1", 4),
    op.SHORT_BINBYTES: ("bytes", 1),
    op.BINBYTES: ("bytes", 4),
    op.BINBYTES8: ("bytes", 8),
    op.BYTEARRAY8: ("bytes", 8),
    op.EXT1: ("extension", 1),
    op.EXT2: ("extension", 2),
    op.EXT4: ("extension", 4),
}
_CONSTANTS: dict[bytes, Callable[[], Any]] = {
    op.NONE: lambda: None,
    op.NEWTRUE: lambda: True,
    op.NEWFALSE: lambda: False,
    op.EMPTY_LIST: list,
    op.EMPTY_SET: list,  # a set's members are never hashed
}


def storable(text: object) -> str:
    """The text with its lone surrogates spelled out, since no other format can hold them."""
    if not isinstance(text, str):
        raise TypeError("a name is not text")
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _extend(target: Any, items: list[Any]) -> None:
    if type(target) is Placeholder:
        target.items = target = target.items or []
    list.extend(target, items)


def fill(table: Any, items: list[Any]) -> dict[Any, Any]:
    """`items` has each key, and then its value."""
    if type(table) is Placeholder:
        table.pairs = table = table.pairs or {}
    if type(table) is not dict:
        raise TypeError("it sets items of something that is not a dict")
    following = iter(items)
    for key in following:
        table[key if type(key) is str or _is_plain_key(key) else OddKey(key)] = next(following)
    return table


def _is_plain_key(key: Any) -> bool:
    """Larger integers can be chosen to collide."""
    if type(key) is tuple and len(key) < 16:
        return all(type(part) is not tuple and _is_plain_key(part) for part in key)
    return type(key) in _SIMPLE or (type(key) is int and not abs(key) >> 60)

"""A pickle reader that imports and calls nothing that a file names.

Globals are looked up in a fixed table of our own inert stand-ins, and any other only records what
was done with it. Long payloads are skipped and their place is noted, so listing reads no data.
"""

import pickle as op  # for the names of opcodes alone
import struct
from collections.abc import Callable, Mapping
from typing import Any

from tensorhaul._common.runtime.host_memory import paused_collector
from tensorhaul._common.text.errors import Error, FormatError
from tensorhaul._common.text.messages import quote
from tensorhaul._formats.base import bad_file
from tensorhaul._formats.diagnosis import UNKNOWN, diagnose
from tensorhaul._formats.pickle.objects import (
    AS_PICKLED,
    Blob,
    Buildable,
    Global,
    Placeholder,
    append_items,
    set_items,
)
from tensorhaul._formats.pickle.window import LONGEST_OPCODE, Window
from tensorhaul._formats.stored_tensor import ByteSource

MAX_OPCODES = 8_000_000
LONG_TEXT = 16 << 10  # from this length on, text is skipped as a payload
_LONGEST_INTEGER = 1024  # bytes; Python refuses to print much longer ones
# What the opcodes and the stand-ins raise when a pickle gives them the wrong things.
_SIGNS_OF_DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    StopIteration,
    TypeError,
    ValueError,
)
_signed = struct.Struct("<i").unpack_from
_unsigned = struct.Struct("<I").unpack_from

# The frequent opcodes as numbers, which is what indexing bytes gives.
_BINGET = ord(op.BINGET)
_BININT = ord(op.BININT)
_BININT1 = ord(op.BININT1)
_BININT2 = ord(op.BININT2)
_BINPUT = ord(op.BINPUT)
_BUILD = ord(op.BUILD)
_EMPTY_DICT = ord(op.EMPTY_DICT)
_EMPTY_TUPLE = ord(op.EMPTY_TUPLE)
_LONG_BINGET = ord(op.LONG_BINGET)
_LONG_BINPUT = ord(op.LONG_BINPUT)
_MARK = ord(op.MARK)
_MEMOIZE = ord(op.MEMOIZE)
_SETITEMS = ord(op.SETITEMS)
_SHORT_BINUNICODE = ord(op.SHORT_BINUNICODE)
_STOP = ord(op.STOP)
_TUPLE1 = ord(op.TUPLE1)
_TUPLE2 = ord(op.TUPLE2)
_CALLS = frozenset(op.REDUCE + op.NEWOBJ)
_TO_THE_MARK = frozenset(
    op.TUPLE + op.APPENDS + op.ADDITEMS + op.FROZENSET + op.POP_MARK + op.INST + op.OBJ
)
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


class Unpickler:
    """Reads the pickles that lie one after another between two offsets of a file.

    `allowed` has the stand-ins by name, and `persistent` resolves persistent ids. With `inline`,
    payloads are read and not skipped, for a pickle whose bytes are not the file's.
    """

    def __init__(
        self,
        reader: ByteSource,
        allowed: Mapping[str, Global],
        *,
        start: int = 0,
        end: int | None = None,
        persistent: Callable[[Any], Any] | None = None,
        inline: bool = False,
        max_opcodes: int = MAX_OPCODES,
    ) -> None:
        if end is None:
            end = reader.size or 0
        self.unknown: dict[str, Global] = {}  # the globals that no stand-in served
        self.dict_attributes: list[Any] = []  # such as a state dict's `_metadata`
        self._reader = reader
        self._window = Window(reader, start, end)
        self._allowed = allowed
        self._persistent = persistent
        self._inline = inline
        self._max_opcodes = max_opcodes
        self._opcode_count = 0

    @property
    def position(self) -> int:
        """The offset after the last pickle that was loaded."""
        return self._window.position

    def load(self) -> Any:
        """The next pickle's object."""
        start = self._window.position
        try:
            with paused_collector(self._window.end - start > 1 << 20):
                return self._run()
        except Error:
            raise
        except _SIGNS_OF_DAMAGE as error:
            raise self._not_valid(start, error) from None

    def _not_valid(self, start: int, error: Exception) -> FormatError:
        """The error for a pickle at `start`: it is another kind of file, cut off, or damaged."""
        end = self._window.end
        first = self._reader.read(start, min(4096, max(0, end - start)))
        if not first.startswith(op.PROTO):
            begins_the_file = start == 0
            if (first or begins_the_file) and (diagnosis := diagnose(first)):
                return self._bad(diagnosis)
            if begins_the_file and self._opcode_count < 20:
                return self._bad(UNKNOWN)
        if self.position > end:
            cause = f"the file is cut off: its pickle needs byte {self.position} of {end}."
        else:
            cause = f"the pickle is damaged near byte {self.position}: {quote(str(error))}."
        return self._bad(f"{cause} Download it again.")

    def _bad(self, cause: str) -> FormatError:
        return bad_file(self._reader.name, cause)

    def _text(self, length: int, encoding: str) -> str | Blob:
        if length >= LONG_TEXT and not self._inline:
            return Blob(self._window.skip(length), length, text=encoding == "utf-8")
        return self._window.take(length).decode(encoding, AS_PICKLED)

    def _global(self, module: Any, name: Any) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a global's name is not text")
        name = f"{module[:300]}.{name[:300]}"
        return self._allowed.get(name) or self.unknown.setdefault(name, Global(name))

    def _call(self, function: Any, arguments: Any) -> Any:
        """What a call gives: the result of its stand-in, or else a placeholder."""
        if type(function) is not Global or type(arguments) is not tuple:
            if type(function) is not Placeholder:
                raise TypeError("it calls something that cannot be called")
            return Placeholder(function.name, (function, arguments))
        if function.call is not None:
            result = function.call(*arguments)
            if result is not NotImplemented:
                return result
            self.unknown[function.name] = function
        return Placeholder(function.name, arguments)

    def _run(self) -> Any:
        """Run opcodes up to the next STOP.

        This is one long loop on purpose. The frequent opcodes are spelled out in it, and work on
        local copies of the window's fields: a call for each would triple the time.
        """
        stack: list[Any] = []  # what lies above the last MARK
        marked: list[list[Any]] = []  # the stacks below it
        memo: dict[int, Any] = {}
        count = self._opcode_count
        limit = self._max_opcodes
        window = self._window
        data = window.data
        base = window.data_start
        at = window.position - base  # the next opcode's place in `data`
        last = len(data) - LONGEST_OPCODE  # an opcode that starts later may not be whole
        try:
            while True:
                if at > last or count >= limit:
                    window.position = base + at
                    if count >= limit:
                        raise self._bad(f"its pickle is over the limit of {limit} opcodes.")
                    window.refill(0)
                    data = window.data
                    base = window.data_start
                    at = 0
                    last = len(data) - LONGEST_OPCODE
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
                    first = stack.pop(-2)
                    stack[-1] = (first, stack[-1])
                elif code in _CALLS:
                    arguments = stack.pop()
                    stack[-1] = self._call(stack[-1], arguments)
                elif code == _BUILD:
                    state = stack.pop()
                    self._build(stack[-1], state)
                elif code == _SETITEMS:
                    items = stack
                    stack = marked.pop()
                    set_items(stack[-1], items)
                elif code == _BININT2:
                    at += 2
                    stack.append(data[at - 2] | data[at - 1] << 8)
                elif code == _BININT:
                    at += 4
                    stack.append(_signed(data, at - 4)[0])
                elif code == _SHORT_BINUNICODE:
                    start = at + 1
                    at = start + data[at]
                    stack.append(data[start:at].decode("utf-8", AS_PICKLED))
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
                    # A rarer opcode reads through the window, and may move it.
                    window.position = base + at
                    try:
                        if code in _TO_THE_MARK:
                            items = stack
                            stack = marked.pop()
                            self._run_on_marked(data[at - 1 : at], items, stack)
                        else:
                            self._run_rare(data[at - 1 : at], stack)
                    finally:
                        data = window.data
                        base = window.data_start
                        at = window.position - base
                        last = len(data) - LONGEST_OPCODE
                    continue
                if data[at] == _MEMOIZE:  # which follows most of them
                    at += 1
                    count += 1
                    memo[len(memo)] = stack[-1]
        finally:
            window.position = base + at
            self._opcode_count = count

    def _build(self, target: Any, state: Any) -> None:
        if type(target) is Placeholder:
            target.state = state if target.state is None else [target.state, state]
        elif isinstance(target, Buildable):
            target.build(state)
        elif type(target) is dict:
            self.dict_attributes.append(state)
        else:
            raise TypeError("it sets the state of something that has none")

    def _run_on_marked(self, code: bytes, items: list[Any], stack: list[Any]) -> None:
        """Run an opcode that takes all the `items` above the last MARK."""
        if code in (op.TUPLE, op.FROZENSET):
            stack.append(tuple(items))
        elif code == op.INST:
            kind = self._global(module=self._window.line(), name=self._window.line())
            stack.append(self._call(kind, tuple(items)))
        elif code == op.OBJ:
            stack.append(self._call(items[0], tuple(items[1:])))
        elif code != op.POP_MARK:
            append_items(stack[-1], items)

    def _run_rare(self, code: bytes, stack: list[Any]) -> None:
        """Run any opcode that `_run` does not spell out, and that takes no MARK."""
        if code in _CONSTANTS:
            stack.append(_CONSTANTS[code]())
        elif code in _SIZED:
            kind, width = _SIZED[code]
            stack.append(self._sized(kind, self._window.number(width)))
        elif code == op.TUPLE3:
            first = stack.pop(-3)
            second = stack.pop(-2)
            stack[-1] = (first, second, stack[-1])
        elif code == op.BINPERSID and self._persistent is not None:
            stack.append(self._persistent(stack.pop()))
        elif code == op.APPEND:
            target = stack[-2]
            append_items(target, [stack.pop()])
        elif code == op.SETITEM:
            target = stack[-3]
            value = stack.pop()
            key = stack.pop()
            set_items(target, [key, value])
        elif code == op.GLOBAL:
            stack.append(self._global(module=self._window.line(), name=self._window.line()))
        elif code == op.STACK_GLOBAL:
            module = stack.pop(-2)
            name = stack.pop()
            stack.append(self._global(module, name))
        elif code == op.BINFLOAT:
            stack.append(struct.unpack(">d", self._window.take(8))[0])
        elif code in (op.PROTO, op.FRAME):
            self._window.skip(1 if code == op.PROTO else 8)
        elif code == op.POP:
            stack.pop()
        elif code in (op.INT, op.LONG):
            stack.append(_decimal(self._window.line()))
        elif code == op.NEWOBJ_EX:
            keywords = stack.pop()
            arguments = stack.pop()
            stack[-1] = Placeholder(stack[-1].name, (arguments, keywords))
        elif code == op.BINPERSID:  # something that its writer keeps elsewhere
            stack[-1] = self._call(self._global("pickle", "persistent_id"), (stack[-1],))
        elif code != op.READONLY_BUFFER:
            raise ValueError(f"opcode {code!r} is not one of protocols 1 to 5")

    def _sized(self, kind: str, number: int) -> Any:
        """The value of an opcode in `_SIZED`, given the number that follows it."""
        if kind == "extension":
            return self._global("copyreg", f"extension {number}")
        if kind == "long" and number <= _LONGEST_INTEGER:
            return self._window.number(number, signed=True)
        if kind not in ("bytes", "long"):
            return self._text(number, kind)
        if self._inline:
            return self._text(number, "latin-1")
        return Blob(self._window.skip(number), number)


def _decimal(line: str) -> int:
    """An integer as the first protocols write it. "00" and "01" are their booleans."""
    digits = line.removesuffix("L")
    if digits in ("00", "01"):
        return digits == "01"
    return int(digits)

"""An Orbax step, and the trees in it: their nesting, their plain values and their arrays."""

import contextlib
import json
from typing import Any

import msgspec

from tensorhaul._common.expression import Workspace
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._formats import assembly, shard_index, states, structure
from tensorhaul._formats.base import Siblings, Table, bad_file
from tensorhaul._formats.orbax.arrays import Arrays
from tensorhaul._formats.pickle.objects import storable
from tensorhaul._formats.states import Member
from tensorhaul._formats.stored_tensor import ByteSource, StoredTensor
from tensorhaul._formats.structure import Converted, TensorRef

_LARGEST_JSON = 200_000_000
_SEQUENCE = 1
_FRAMEWORKS = {"jax.Array": "jax", "np.ndarray": "numpy", "scalar": "numpy"}
_EMPTY: dict[str, Any] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple}
_EMPTY["NamedTuple"] = tuple
_ONLY_ITEM = "default"


def parse_tree(source: ByteSource, folder: Siblings) -> Table:
    with assembly.reading_metadata(source, "Orbax"):
        return _table(_Tree(source, folder, "", source.name).member(), source)


def parse_step(source: ByteSource, folder: Siblings) -> Table:
    """Each item's name comes before its tensors', unless it is the only and unnamed one."""
    members = {}
    notes = []
    faults: list[str] = []
    with assembly.reading_metadata(source, "Orbax"):
        step = _json_of(source)
        if not step.get("commit_timestamp_nsecs"):
            raise bad_file(folder.name, "its save did not finish. Name an earlier step.")
        for item, handler in step["item_handlers"].items():
            shard_index.inside(item, source.name)
            if (member := _item(item, str(handler), folder, source.name, faults)) is not None:
                members[storable(item)] = member
            elif "Json" not in str(handler):
                notes.append(f"its item {quote(item)} is of a {quote(handler)}, and is left out.")
    only = members.get(_ONLY_ITEM)
    if only is not None and members.keys() <= {_ONLY_ITEM, "metrics"}:
        table = _table(only, source)
    else:
        table = states.joined_state(members, source.size or 0, [], leaves_model_out=False)
    return msgspec.structs.replace(table, notes=notes, faults=faults)


def _item(item: str, handler: str, folder: Siblings, file: str, faults: list[str]) -> Member | None:
    if "Json" in handler:
        name = f"{item}/metrics" if item == "metrics" else f"{item}/metadata"
        source = folder.parts([name])[name]
        if isinstance(source, OSError):
            faults.append(f"its item {quote(item)} lacks {quote(name)}, and is left out.")
            return None
        return Member(_json_of(source), {})
    if "PyTree" not in handler and "Standard" not in handler:
        return None
    source = folder.parts([f"{item}/_METADATA"])[f"{item}/_METADATA"]
    if isinstance(source, OSError):
        raise source
    return _Tree(source, folder, f"{item}/", file).member()


def _table(member: Member, source: ByteSource) -> Table:
    values = dict(structure.plain_values(member.nesting))
    values = {key: text for key, text in values.items() if text not in ("None", "null")}
    return Table(
        member.tensors,
        metadata=values or None,
        size=source.size or 0,
        plain_values=list(values),
        nesting=lambda: member.nesting,
    )


def _json_of(source: ByteSource) -> Any:
    try:
        return json.loads(source.read(0, min(source.size or 0, _LARGEST_JSON)))
    except (ValueError, RecursionError) as error:
        cause = f"it is not valid JSON: {quote(str(error))}. Copy it again."
        raise bad_file(source.name, cause) from None


def _json_in(folder: Siblings, name: str) -> Any:
    """None if the file is not there."""
    source = folder.parts([name])[name]
    return None if isinstance(source, OSError) else _json_of(source)


class _Tree:
    def __init__(self, source: ByteSource, folder: Siblings, path: str, file: str) -> None:
        """`path` is the tree's within `folder`, and `file` the one that its tensors count as in."""
        self._source = source
        self._folder = folder
        self._path = path
        self._file = file

    def member(self) -> Member:
        settings = _json_of(self._source)
        if settings.get("use_ocdbt") is None:  # earlier releases do not record it
            manifest = f"{self._path}manifest.ocdbt"
            settings["use_ocdbt"] = not isinstance(
                self._folder.parts([manifest])[manifest], OSError
            )
        paths: dict[str, list[Any]] = {}
        kinds: dict[str, str] = {}
        for entry in settings["tree_metadata"].values():
            keys = entry["key_metadata"]
            name = storable(".".join(key["key"] for key in keys))
            if name in paths or len(keys) >= structure.MAX_DEPTH:
                raise ValueError(f"two of its paths make {name}, or one is too deep")
            paths[name] = [int(k["key"]) if k["key_type"] == _SEQUENCE else k["key"] for k in keys]
            kinds[name] = entry["value_metadata"]["value_type"]
        stored = {name: name for name, kind in kinds.items() if kind in _FRAMEWORKS}
        for name in stored:
            shard_index.inside(name, self._source.name)
        tensors = Arrays(self._folder, self._path, settings).tensors(stored, self._file)
        values = {name: self._value(name, kind, tensors) for name, kind in kinds.items()}
        for name, implementation in self._random_keys(kinds).items():
            values[name] = Converted("jax", f"key:{implementation}", values[name])
        return Member(_nested(values, paths), tensors)

    def _value(self, name: str, kind: str, tensors: dict[str, StoredTensor]) -> Any:
        """A Python number leaves `tensors`."""
        if kind in _EMPTY:
            return _EMPTY[kind]()
        if kind == "string":
            return _json_in(self._folder, f"{self._path}_strings.json")[name]
        if kind not in _FRAMEWORKS:
            cause = f"{quote(name)} is of the type {quote(kind)}, which only its own handler reads"
            raise UnsupportedError(
                f"{printable(self._source.name)}: {cause}; restore it with Orbax"
            )
        expression = tensors[name].expression
        if kind == "scalar" and expression is not None and not expression.shape:
            del tensors[name]
            return expression.step(()).combine([], Workspace()).view(NUMPY[expression.dtype]).item()
        return TensorRef(name, _FRAMEWORKS[kind])

    def _random_keys(self, kinds: dict[str, str]) -> dict[str, str]:
        """JAX's typed keys are stored as their bits, with a note of their kind."""
        notes = _json_in(self._folder, f"{self._path}array_metadatas/process_0") or {}
        found = {}
        for entry in notes.get("array_metadatas", ()):
            array = entry["array_metadata"]
            with contextlib.suppress(KeyError, TypeError):
                if kinds[array["param_name"]] == "jax.Array":
                    found[array["param_name"]] = array["ext_metadata"]["random_key_impl"]
        return found


def _nested(values: dict[str, Any], paths: dict[str, list[Any]]) -> Any:
    """Under one more key, so that a list at the top is made a list too."""
    rooted = {name: ["", *path] for name, path in paths.items()}
    return structure.from_paths(values, rooted).get("", {})

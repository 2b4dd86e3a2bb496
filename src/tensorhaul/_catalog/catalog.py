"""An opened checkpoint: its stored tensors, and the stores that hold their chunks."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tensorhaul._catalog.ledger import Ledger
from tensorhaul._catalog.metadata import DeferredMetadata
from tensorhaul._common.text.errors import Error
from tensorhaul._common.text.messages import listing, printable, quote, unknown_name, warn
from tensorhaul._common.values.dtypes import DType
from tensorhaul._formats import annotations
from tensorhaul._formats.base import Format, Table, bad_file, wrong_size
from tensorhaul._formats.stored_tensor import Chunk, Codec, StoredTensor
from tensorhaul._storage.base import Store
from tensorhaul._storage.decoded import DecodedStore, LastDecoded
from tensorhaul._storage.folder import Folder
from tensorhaul._storage.observed import ObservedStore


class OpenFile(msgspec.Struct, frozen=True):
    """One file of a checkpoint, and what it holds."""

    store: Store
    table: Table
    format: Format
    parts: tuple[Store, ...] = ()  # the other files in which its tensors' chunks lie
    indexed: Mapping[str, StoredTensor] | None = None  # where an index and the table disagree
    place: tuple[Folder, str] | None = None  # its folder, and its name there
    has_unopened_siblings: bool = False

    @property
    def tensors(self) -> Mapping[str, StoredTensor]:
        return self.table.tensors if self.indexed is None else self.indexed


class Quantized(msgspec.Struct, frozen=True):
    """How a tensor that is shown as its values is stored."""

    scheme: str
    nbytes: int  # with its scales


class Catalog:
    """The tensors of a checkpoint's files, as one table.

    Unless `unique`, a name may be in several files, and means the first. With `one_pass`, streams
    are left as they are, for a single load that may not need a copy.
    """

    def __init__(
        self,
        name: str,
        files: Sequence[OpenFile],
        *,
        with_ties: bool = True,
        unique: bool = True,
        one_pass: bool = False,
    ) -> None:
        self.name = name
        self.files = files
        self.is_closed = False
        self.stores = {store.name: store for file in files for store in (*file.parts, file.store)}
        self.mappable = {file.store for file in files if file.format.is_mappable}
        self.streams = [name for name, store in self.stores.items() if not store.seekable]
        self.metadata: dict[str, str] | None = None
        self.implied_metadata: dict[str, str] = {}
        self.ties: dict[str, str] = {}  # each alias, and the name whose bytes it shares
        self.lost_ties: list[tuple[str, annotations.Tie]] = []  # aliases of what is not here
        self.quantized: Mapping[str, Quantized] = {}
        self.is_dequantized = False  # whether it is known to show only plain values
        self.stored_names: Mapping[str, str] = {}  # of the tensors that a view has renamed
        self.ledger: Ledger | None = None  # if what is read is hashed on its way
        self._decoded: dict[Codec, Store] = {}
        self._behind: Catalog | None = None  # the catalog that this is a view of
        self._is_borrowed = False
        for file in files:
            self._add_ties_and_metadata(file)
        self.tensors = files[0].tensors if len(files) == 1 else self._joined(unique)
        if with_ties and annotations.TIES in (self.metadata or ()):
            self.tensors = self._with_aliases(self.tensors)
        if not one_pass:
            self.spool_streams()

    def new_ledger(self) -> Ledger:
        return Ledger({self.stores[file.store.name]: file.table for file in self.files})

    def keep_ledger(self, observes: bool = True) -> None:
        """Before any view of it is made. If it `observes`, reads are hashed as they pass."""
        if annotations.CHECKSUMS in (self.metadata or ()):
            self.spool_streams()
        ledger = self.new_ledger()
        self.ledger = ledger
        self.stores = dict(self.stores)
        for name, store in self.stores.items():
            is_in_memory = store.peek(0, 0) is not None
            if observes and ledger.has_file(name) and not is_in_memory:
                self.stores[name] = ObservedStore(store, functools.partial(ledger.observe, name))
                if store in self.mappable:
                    self.mappable = {*self.mappable, self.stores[name]}

    def showing(self, tensors: Mapping[str, StoredTensor], ties: dict[str, str]) -> "Catalog":
        """The same files under other tensors. Closing the new catalog closes this one."""
        view = copy.copy(self)
        view.tensors = tensors
        view.ties = ties
        view._behind = self
        return view

    def renamed(self, new_names: Mapping[str, str]) -> "Catalog":
        """A view of only the tensors that `new_names` has, under those names."""
        tensors = {}
        ties = {}
        firsts: dict[str, str] = {}  # for each stored name, the first new one that shares its data
        for old, new in new_names.items():
            tensor = self.tensors[old]
            tensors[new] = tensor if new == old else msgspec.structs.replace(tensor, name=new)
            first = firsts.setdefault(self.ties.get(old, old), new)
            if first != new:
                ties[new] = first
        view = self.showing(tensors, ties)
        view.stored_names = {new: old for old, new in new_names.items() if new != old}
        return view

    def left_out(self) -> list[str]:
        """The names that the catalog behind this view has, and that it does not show."""
        if self._behind is None:
            return []
        shown = {self.stored_names.get(name, name) for name in self.tensors}
        return [name for name in self._behind.tensors if name not in shown]

    @property
    def is_partial(self) -> bool:
        """Whether a selection left some shards of its checkpoint unopened."""
        return any(file.has_unopened_siblings for file in self.files)

    def as_stored(self) -> "Catalog":
        """The catalog without the views that were put in front of its files."""
        if self._behind is None or not self.files:
            return self
        if self._is_borrowed:
            return self._behind.borrowed().as_stored()
        return self._behind.as_stored()

    def own_metadata(self) -> dict[str, str]:
        """A copy of the metadata, without tensorhaul's keys."""
        own = annotations.without_ours(self.metadata or {})
        deferred = {key: value for f in self.files for key, value in f.table.deferred.items()}
        return DeferredMetadata(own | deferred) if deferred else own

    def convention(self) -> str | None:
        """Whose layout its tensors are known to have."""
        if recorded := annotations.convention(self.metadata, self.name):
            return recorded
        if framework := self._framework_of_state():
            return framework
        if labelled := annotations.labelled_convention(self.metadata):
            return labelled
        return next((file.format.convention for file in self.files), None)

    def layout(self) -> str | None:
        """As `convention`, or else what `format: np` suggests: Paddle's libraries label it so."""
        is_labelled = (self.metadata or {}).get("format") == "np"
        return self.convention() or ("paddle" if is_labelled else None)

    def _framework_of_state(self) -> str | None:
        """Torch or Paddle, if a recorded state says that its tensors came from only one."""
        if annotations.STATE not in (self.metadata or ()):
            return None
        from tensorhaul._formats.restructuring import leaves

        try:
            frameworks = {tensor.framework for _, tensor in leaves(self.structure())}
        except Error:  # it is an error only where the state is asked for
            return None
        frameworks &= {"torch", "paddle"}
        return frameworks.pop() if len(frameworks) == 1 else None

    def borrowed(self) -> "Catalog":
        """A copy whose `close` does nothing, for a call on a catalog that stays open."""
        self.check_open()
        view = copy.copy(self)
        view._is_borrowed = True
        return view

    def find(self, name: str) -> StoredTensor:
        try:
            return self.tensors[name]
        except KeyError:
            raise unknown_name(name, self.tensors, self.name) from None

    def warn(self, *more: str) -> None:
        """Say, in one warning, what its files hold and it leaves out."""
        files = () if self._is_borrowed else self.files  # its owner has been told
        notes = [note for file in files for note in (*file.table.faults, *file.table.notes)]
        notes = list(dict.fromkeys([*notes, *more]))
        if len(notes) > 6:
            notes = [*notes[:5], f"{len(notes) - 5} more."]
        if notes:
            warn(f"{printable(self.name)}: " + " Also, ".join(notes), UserWarning)

    def has_nesting(self) -> bool:
        """Whether its format nests tensors and plain values, as pickles do."""
        return len(self.files) == 1 and self.files[0].table.nesting is not None

    def structure(self) -> Any:
        """The state that was saved, with a `TensorRef` for each tensor."""
        from tensorhaul._formats import structure

        if self.metadata is not None and annotations.STATE in self.metadata:
            return structure.decode(self.metadata, self.name)
        if len(self.files) == 1 and (nesting := self.files[0].table.nesting) is not None:
            return nesting()
        metadata = self.implied_metadata | (self.metadata or {})
        framework = "torch" if metadata.get("format") == "pt" else "numpy"
        return {name: structure.TensorRef(name, framework) for name in self.tensors}

    def fingerprint(self) -> str:
        """A hash of its names and metadata, which tell one step's state from another's."""
        import xxhash

        described = list(self.tensors), sorted((self.metadata or {}).items())
        return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(described))

    def lost_state(self) -> str | None:
        """What a run's step lacks of the state that it was saved with, as when a shard is lost."""
        if annotations.STEP not in (self.metadata or ()):
            return None
        if annotations.STATE not in (self.metadata or ()):
            return "it lacks the shard that has its state's nesting. Get it again."
        from tensorhaul._formats import structure

        names = structure.tensor_names(self.structure())
        if lost := [name for name in names if name not in self.tensors]:
            return f"it lacks {listing(lost)}, which its state has. Get it again."
        return None

    def state_values(self) -> dict[str, str]:
        """The plain values of the state that its metadata records, as text."""
        if annotations.STATE not in (self.metadata or ()):
            return {}
        from tensorhaul._formats import structure

        return dict(structure.plain_values(self.structure()))

    def dtype_of(self, name: str) -> DType | None:
        """A tensor's dtype, even if a selection hides it; not that of a decoded weight's parts."""
        if name in self.tensors:
            return self.tensors[name].dtype
        if self._behind is None or self._behind.is_dequantized != self.is_dequantized:
            return None
        return self._behind.dtype_of(name)

    def store_of(self, chunk: Chunk) -> Store:
        """The store in which the chunk's offset counts."""
        store = self.stores[chunk.file]
        codec = chunk.codec
        if codec is None:
            return store
        decode = functools.partial(codec.decode, store)
        decoded = DecodedStore(store, codec.nbytes, decode, self._last_decoded)
        return self._decoded.setdefault(codec, decoded)

    @functools.cached_property
    def _last_decoded(self) -> LastDecoded:
        return LastDecoded()

    def spool_streams(self) -> None:
        """Copy streams to temporary files, for reads that are not one pass in file order."""
        while self.streams:
            file = self.streams.pop(0)
            stream = self.stores[file]
            store = stream.spooled()
            self.stores[file] = store
            self.mappable.add(store)
            expected = stream.size or 0
            actual = store.size or 0
            if actual != expected:
                raise wrong_size(file, expected, actual if actual < expected else None)

    def finish_streams(self) -> None:
        """Check the length of each stream, which is known only at its end."""
        for file in self.streams:
            if not self.stores[file].ends_in_time():
                raise wrong_size(file, self.stores[file].size or 0, None)

    def check_open(self) -> None:
        if self.is_closed:
            raise ValueError(f"{printable(self.name)} is closed; open it again")

    def close(self) -> None:
        if self._is_borrowed:
            return
        self.is_closed = True
        if self._behind is not None:
            self._behind.close()
        for store in (*self.stores.values(), *self._decoded.values()):
            store.close()

    def _add_ties_and_metadata(self, file: OpenFile) -> None:
        tensors = file.tensors
        for alias, target in file.table.ties.items():
            if alias in tensors and target in tensors:
                self.ties[alias] = target
        self.implied_metadata.update(file.format.implied_metadata)
        if file.table.metadata is not None:  # an earlier file's values win
            self.metadata = {**file.table.metadata, **(self.metadata or {})}

    def _joined(self, unique: bool) -> Mapping[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for file in self.files:
            for tensor in file.tensors.values():
                first = tensors.setdefault(tensor.name, tensor)
                if unique and first is not tensor:
                    both = f"{printable(first.file)} and {printable(tensor.file)}"
                    cause = f"tensor {quote(tensor.name)} is in both {both}. Keep one."
                    raise bad_file(self.name, cause)
        return tensors

    def _with_aliases(self, stored: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        """The tensors, with each recorded alias at the position that it was saved from."""
        tensors: dict[str, StoredTensor] = {}
        for file in self.files:
            ties = annotations.ties(file.table.metadata, file.store.name)
            names = iter(file.tensors)
            start = len(tensors)
            # Another tool may have kept the record while it added or dropped tensors.
            aliases = [tie for tie in ties if tie.alias not in stored]
            for tie in sorted(aliases, key=lambda tie: tie.position):
                if tie.target not in stored:
                    self.lost_ties.append((file.store.name, tie))
                    continue
                while len(tensors) - start < tie.position:
                    name = next(names, None)
                    if name is None:
                        break
                    tensors[name] = stored[name]
                tensors[tie.alias] = msgspec.structs.replace(stored[tie.target], name=tie.alias)
                self.ties[tie.alias] = tie.target
            tensors.update((name, stored[name]) for name in names)
        return tensors

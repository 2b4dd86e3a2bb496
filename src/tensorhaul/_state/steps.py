"""How a run's steps lie in its folder: their names, their records, and when one exists."""

import contextlib
import errno
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.discovery import candidates
from tensorhaul._catalog.sources import Entries, open_catalog
from tensorhaul._common.text.errors import Fault, FormatError, MissingShardError
from tensorhaul._common.text.messages import check_text, listing, plural, quote
from tensorhaul._formats import annotations
from tensorhaul._formats.base import bad_file
from tensorhaul._storage.folder import locate
from tensorhaul._storage.run_folder import RunFolder
from tensorhaul._storage.urls import options_of, with_options

_SUBFOLDER = re.compile(r"step-(\d{8}|[1-9]\d{8,30})", re.ASCII)
_ENTRIES = ("model.safetensors", "model.safetensors.index.json")  # a save's last write is one
_NUMBERED_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_OWN_FILE = re.compile(
    r"model\.safetensors(\.index\.json)?|model-\d+-(of-\d+|save-[0-9a-f]{12})\.safetensors"
    r"|\.tensorhaul-[^/]*"
)
_UNFINISHED = ".tensorhaul-"  # begins the names that only a save or a deletion under way has
_DELETING = _UNFINISHED + "deleting"


def record_of(step: int, metrics: Mapping[str, Any] | None, *, has_checksums: bool) -> str:
    """The value of a step's own metadata key, which each of its files has."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f'metrics is a mapping, such as {{"loss": 0.5}}, not {quote(metrics)}')
    numbers = {}
    for name, value in (metrics or {}).items():
        check_text(name, "a metric's name")
        try:
            number = value.item() if hasattr(value, "item") else value
            numbers[name] = repr(float(number + 0))  # which refuses text
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"the metric {quote(name)} is not one number") from None
    record = annotations.Step(1, step, numbers, has_checksums, save=secrets.token_hex(8))
    return msgspec.json.encode(record).decode()


def record_in(catalog: Catalog) -> annotations.Step | None:
    """None for a checkpoint that no manager saved."""
    if catalog.metadata is None or annotations.STEP not in catalog.metadata:
        return None
    return annotations.decode(catalog.metadata, annotations.STEP, annotations.Step, catalog.name)


def metrics_in(catalog: Catalog) -> dict[str, float] | None:
    record = record_in(catalog)
    if record is None:
        return None
    try:
        return {name: float(text) for name, text in record.metrics.items()}
    except ValueError as error:
        raise annotations.damaged(annotations.STEP, catalog.name, error) from None


def is_damage(error: BaseException | None) -> bool:
    """Whether a step's own files are at fault, and not the storage or the caller."""
    if isinstance(error, FormatError):
        return error._fault is not Fault.NOT_DAMAGE
    return isinstance(error, MissingShardError)


class Steps:
    """The steps in a run's folder. It keeps nothing: each answer comes from a listing."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def path(self, step: int) -> str:
        return self.folder.path(subfolder_of(step))

    def begun(self) -> list[int]:
        """Those that have a subfolder, in order."""
        matches = map(_SUBFOLDER.fullmatch, self.folder.subfolders())
        return sorted(int(match[1]) for match in matches if match)

    def why_there_may_be_none(self) -> str:
        """For a run without a step: what suggests that it is not a new one, if anything."""
        if begun := self.begun():
            return f"no step has a checkpoint, though {plural(len(begun), 'step')} had begun"
        if any(map(self.folder.has, _ENTRIES)):
            return "it has no step, but is itself a checkpoint, which `load_state` restores"
        return ""

    def exists(self, step: int) -> bool:
        return _is_committed(self.folder.names_in(subfolder_of(step)))

    def committed(self, among: Collection[int]) -> list[int]:
        names = self.folder.names_in_each([subfolder_of(step) for step in among])
        return [step for step in among if _is_committed(names[subfolder_of(step)])]

    def newest(self, but: Collection[int] = ()) -> int | None:
        """The newest that is committed. It lists the folder, and looks into as few as it can."""
        begun = self.begun()
        while True:
            for step in reversed(begun):
                if step not in but and self.exists(step):
                    return step
            # The run's writer may have saved a step, and deleted all the listed ones.
            listed_before = begun
            begun = self.begun()
            if begun == listed_before:
                return next((s for s in begun[-1:] if s not in but and self.exists(s)), None)

    def open(self, step: int) -> Catalog:
        """A step whose headers agree with each other. The caller closes it."""
        folder = self.path(step)
        try:  # by its own name, since the user may have put other checkpoints beside it
            catalog = open_catalog(with_options(folder + _ENTRIES[0], options_of(folder)), None)
        except MissingShardError:
            raise
        except FileNotFoundError:
            if not self.exists(step):
                raise self.absent(step) from None
            shards = filter(_NUMBERED_SHARD.fullmatch, self._own_files(step))
            sets = candidates(sorted(shards), None, lambda index: ())
            if len(sets) != 1:
                raise bad_file(folder, "it has lost its index. Get it again.") from None
            catalog = open_catalog(Entries(locate(folder)[1], sets[0]), None)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(catalog.close)
            _check_headers(catalog)
            self._check_not_hidden(step, catalog)
            cleanup.pop_all()
        return catalog

    def _check_not_hidden(self, step: int, catalog: Catalog) -> None:
        """A single file wins over an index, so a stray one would hide the step's own shards."""
        record = record_in(catalog)
        if record is None or record.step == step or not set(_ENTRIES) <= set(self._own_files(step)):
            return
        cause = f"its {_ENTRIES[0]} is of step {record.step}, and hides its shards. Remove that."
        raise bad_file(catalog.name, cause)

    def absent(self, step: int) -> FileNotFoundError:
        cause = f"The run has no step {step}, or no longer; `steps()` lists those that it has"
        return FileNotFoundError(errno.ENOENT, cause, self.folder.name)

    def make_durable(self, step: int, *, with_files: bool) -> None:
        names = self._own_files(step) if with_files else []
        files = [name for name in names if not name.startswith(_UNFINISHED)]
        self.folder.make_durable(subfolder_of(step), files)

    def delete(self, step: int) -> None:
        """Remove its own files, in an order in which what is left never passes for a step."""
        subfolder = subfolder_of(step)
        names = self._own_files(step)
        if any(map(_NUMBERED_SHARD.fullmatch, names)):
            self.folder.mark(subfolder, _DELETING)
            names.append(_DELETING)
        entries = [name for name in names if name in _ENTRIES]
        hidden = [name for name in names if name.startswith(_UNFINISHED)]
        shards = [name for name in names if name not in entries and name not in hidden]
        for part in (entries, shards):
            if part:
                self.folder.remove(subfolder, part)
        self.folder.remove(subfolder, dict.fromkeys(hidden))

    def abort_uploads(self) -> None:
        def is_own(path: str) -> bool:
            subfolder, _, name = path.partition("/")
            return bool(_SUBFOLDER.fullmatch(subfolder) and _OWN_FILE.fullmatch(name))

        self.folder.abort_uploads(is_own)

    def _own_files(self, step: int) -> list[str]:
        return list(filter(_OWN_FILE.fullmatch, self.folder.names_in(subfolder_of(step))))


def subfolder_of(step: int) -> str:
    return f"step-{step:08d}"


def _is_committed(names: Collection[str]) -> bool:
    """Numbered shards that no save or deletion left unfinished are a step that lost its index."""
    if any(entry in names for entry in _ENTRIES):
        return True
    is_unfinished = any(name.startswith(_UNFINISHED) for name in names)
    return not is_unfinished and any(map(_NUMBERED_SHARD.fullmatch, names))


def _check_headers(catalog: Catalog) -> None:
    catalog.new_ledger()  # which checks the records
    metrics_in(catalog)
    if fault := catalog.lost_state():
        raise bad_file(catalog.name, fault)
    for file in catalog.files:
        tensors = file.table.tensors
        if file.tensors.keys() != tensors.keys():
            raise bad_file(file.store.name, "its index names other tensors. Get the step again.")
        recorded = annotations.checksums(file.table.metadata, file.store.name)
        if recorded is None:
            continue
        expected = {(name, known.dtype, known.shape) for name, known in recorded.items()}
        found = {(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        if odd := sorted({name for name, *_ in expected ^ found}):
            cause = f"its header and its checksums disagree on {listing(odd)}. Get it again."
            raise bad_file(file.store.name, cause)

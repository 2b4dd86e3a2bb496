"""One conversion. Creation reads the headers and touches nothing."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec

from tensorhaul._api import quantized_warnings, saving, side_files
from tensorhaul._api.side_files import SideFile
from tensorhaul._api.sources import lazy_tensors, open_source
from tensorhaul._catalog import discovery, model_folder
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.model_folder import Part
from tensorhaul._catalog.shards import indexed_files
from tensorhaul._catalog.sources import Entries
from tensorhaul._common.dtypes import DType
from tensorhaul._common.errors import NoMatchError, UnsupportedError
from tensorhaul._common.messages import Advice, listing, option, printable, quote, warn
from tensorhaul._common.patterns import Rule
from tensorhaul._common.tensors import Shape
from tensorhaul._formats import annotations
from tensorhaul._formats import registry as formats
from tensorhaul._kernels.cast import cast_target
from tensorhaul._quantization import config as quantization
from tensorhaul._read.cast_rule import CastRule
from tensorhaul._read.executor import Ranks
from tensorhaul._read.lazy import Tensors, catalog_of
from tensorhaul._storage import opening
from tensorhaul._storage.folder import Folder, locate
from tensorhaul._write.capture import Contents
from tensorhaul._write.target import SaveTarget


class Opened(NamedTuple):
    """One checkpoint of the source."""

    path: str  # within the model
    name: str
    tensors: Tensors


# Gives the tensors to write. It takes all of a model's parts at once.
Edit = Callable[[list[Opened]], list[Tensors]]


class Source(msgspec.Struct, frozen=True):
    given: object
    format: str | None = None
    variant: str | None = None
    dequantize: bool | None = None
    prefers_folder: bool = True  # for a new target without a suffix, even with no side files

    def open(self, folder: Folder | None) -> Catalog:
        """A conversion is the cure for trailing bytes, so it alone takes them."""
        given = self.given if folder is None else folder
        if folder is not None and (files := self._files_in(folder)):
            given = Entries(folder, files)
        catalog = open_source(given, self.format, drops_trailing=True, dequantize=self.dequantize)
        catalog.warn()
        return catalog

    def _files_in(self, folder: Folder) -> list[str]:
        """Empty where a load of the folder would choose well."""
        names, format = sorted(folder.contents()[0]), formats.by_name(self.format)
        shards = functools.partial(indexed_files, folder)
        if self.variant is not None:
            own = discovery.variant_files(names, self.variant)
            if found := discovery.candidates(own, format, shards):
                return found[0]
        if side_files.CONFIG in names:
            found = discovery.candidates([n for n in names if n[0] != "."], format, shards)
            main = [files for files in found if model_folder.is_main(files[0])]
            if len(main) == 1 and (others := [files[0] for files in found if files not in main]):
                warn(
                    f"{printable(folder.name)}: it also holds {listing(others)}, which is left out"
                )
                return main[0]
        return []


class Output(NamedTuple):
    """One checkpoint of the result."""

    target: Any
    contents: Contents
    tensors: dict[str, tuple[DType, Shape]]  # as they will be stored
    aliases: set[str]  # those of them that take no room


class Conversion:
    def __init__(
        self,
        source: Source,
        edit: Edit,
        call: saving.SaveCall,
        metadata: Mapping[str, str] | None,
        dedupe: bool,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._source, self._call = source, call
        if source.variant is not None and not re.fullmatch(r"[\w-]+", source.variant):
            raise ValueError(
                option("variant") + f' is a word such as "fp16", not {quote(source.variant)}'
            )
        folder = model_folder.folder_of(source.given)
        path = opening.as_path(call.target)
        is_named = path is None or (formats.by_suffix(path) is not None and not os.path.isdir(path))
        parts = [] if folder is None or is_named else model_folder.parts_of(folder)
        is_model = len(parts) > 1 or any(side_files.CONFIG in part.side_files for part in parts)
        options = call.format, call.max_shard_size, True, call.durable
        wants_folder = is_model or (bool(parts) and source.prefers_folder) or call.group is not None
        self._where = SaveTarget(call.target, *options, wants_folder)
        self._is_in_place = folder is not None and self._where.is_at(folder)
        if not self._where.is_folder:
            parts = []
        converted = [part for part in parts if part.is_converted]
        if parts and not converted:
            raise NoMatchError(f"{printable(parts[0].folder.name)}: none of its parts has weights")
        folders: list[Folder | None] = [part.folder for part in converted]
        catalogs = [
            cleanup.enter_context(contextlib.closing(source.open(its_folder)))
            for its_folder in folders or [folder]
        ]
        is_gguf = any(file.format.name == "gguf" for c in catalogs for file in c.files)
        if is_gguf and call.format is None and self._where.name.endswith(".gguf"):
            raise UnsupportedError(
                f"{printable(self._where.name)}: GGUF is read, not written; end the name in "
                ".safetensors, or name a folder"
            )
        paths = [part.path for part in converted] or [""]
        given = [
            Opened(path, c.name, lazy_tensors(c)) for path, c in zip(paths, catalogs, strict=True)
        ]
        edited = edit([part._replace(tensors=dict(part.tensors)) for part in given])
        self.outputs: list[Output] = []
        changes: dict[str, side_files.Changes] = {}
        for before, tensors, catalog in zip(given, edited, catalogs, strict=True):
            quantized_warnings.of_lost_scales(catalog, before.tensors, tensors)
            if catalog.quantized and not parts:
                quantized_warnings.of_stale_config(self._where)
            contents = self._contents(catalog, tensors, metadata, dedupe)
            stored = _described(tensors, call.dtype)
            aliases = set(catalog_of(tensors).ties if dedupe else ())
            if tensors or len(catalogs) == 1:
                self.outputs.append(
                    Output(self._target(before.path, catalog), contents, stored, aliases)
                )
            dtype = None if call.dtype is None else side_files.main_dtype(stored.values())
            changes[before.path] = side_files.changes(
                before.tensors, tensors, dtype, bool(catalog.quantized)
            )
        used = {os.path.basename(name) for catalog in catalogs for name in catalog.stores}
        self.side_files = [
            file for part in parts for file in self._side_files(part, changes.get(part.path), used)
        ]
        for output in () if call.overwrite else self.outputs:
            SaveTarget(output.target, call.format, call.max_shard_size, False, None).check_absent()

    def _contents(
        self, catalog: Catalog, tensors: Tensors, metadata: Mapping[str, str] | None, dedupe: bool
    ) -> Contents:
        own = catalog.implied_metadata | catalog.own_metadata()
        return Contents(
            tensors,
            own if metadata is None else metadata,
            dedupe,
            catalog.own_structure() if list(tensors) == list(catalog.tensors) else [],
            convention=annotations.convention(catalog.metadata, catalog.name),
            is_settled=not isinstance(self._source.given, Mapping),
        )

    def _target(self, path: str, catalog: Catalog) -> Any:
        where, variant = self._where, self._source.variant
        if not where.is_folder:
            return self._call.target
        first = catalog.files[0].store.name if catalog.files else ""
        stem = model_folder.stem_for(first) + ("" if variant is None else f".{variant}")
        if self._is_in_place and catalog.files and catalog.files[0].format is where.format:
            stem = model_folder.single_name(first).rpartition(".")[0] if variant is None else stem
        if stem == "model" or where.has_loose_files:
            return where.inside(path)
        return where.inside(path + stem + where.format.suffixes[0])

    def _side_files(
        self, part: Part, changes: side_files.Changes | None, used: set[str]
    ) -> list[SideFile]:
        # In place, a variant's config is also that of the plain weights.
        is_shared = self._is_in_place and self._source.variant is not None
        files = []
        for name in part.side_files:
            edited = None
            if name in quantization.FILES and changes is not None and changes.dequantizes:
                shown, there, _ = locate(self._where.inside(part.path + name))
                if there.has(name):
                    warn(f"{printable(shown)} will not hold of the plain weights; remove it")
                continue
            if name == side_files.CONFIG and changes is not None and not is_shared:
                edited = side_files.edited_config(part.folder, changes)
            if edited is not None or not (self._is_in_place or name in used):
                files.append(SideFile(part.path + name, part.folder, edited))
        return files

    def run(self, ranks: Ranks, cleanup: contextlib.ExitStack) -> "Future[None] | None":
        """The side files go last, so that a config never describes weights that are not there."""

        def finish() -> None:
            is_first = ranks.rank is None or ranks.rank.index == 0
            kept = [file.path for file in self.side_files if is_first and not self._bring(file)]
            if kept:
                warn(
                    f"{printable(self._where.name)}: its own {listing(kept)} stay, and differ from "
                    "the source's; to replace them, pass " + Advice("overwrite=True", "--force")
                )

        future = None
        for number, output in enumerate(self.outputs, 1):
            is_last = number == len(self.outputs)
            call = msgspec.structs.replace(
                self._call,
                target=output.target,
                in_background=self._call.in_background and is_last,
                afterwards=finish if is_last else None,
            )
            future = saving.run(functools.partial(_contents, output), call)
        if future is not None:
            sources = cleanup.pop_all()
            future.add_done_callback(lambda _: sources.close())
        return future

    def _bring(self, file: SideFile) -> bool:
        """False if another file has its place."""
        _, folder, name = locate(self._where.inside(file.path))
        if folder.has(name):
            with contextlib.closing(folder.open(name)) as old:
                if file.equals(old):
                    return True
            if not (self._call.overwrite or self._is_in_place):
                return False
        file.write(lambda: self._where.open_side_file(file.path))
        return True


def _contents(output: Output) -> Contents:
    return output.contents


def _described(tensors: Tensors, dtype: object) -> dict[str, tuple[DType, Shape]]:
    casts = CastRule(Rule("dtype", dtype, cast_target))
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    return {n: (casts.result(n, t.dtype, dtypes.get), t.shape) for n, t in tensors.items()}

"""Opens the checkpoints of a model that is to be converted."""

import functools

import msgspec

from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._catalog import discovery, model_folder
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.shards import indexed_files, variant_in
from tensorhaul._catalog.sources import Entries
from tensorhaul._common.text.messages import listing, printable, warn
from tensorhaul._convert import side_files
from tensorhaul._convert.weights import Weights
from tensorhaul._formats import registry as formats
from tensorhaul._lazy.tensor import lazy_tensors
from tensorhaul._storage.folder import Folder
from tensorhaul._write.facts import facts_of


class ModelSource(msgspec.Struct, frozen=True, kw_only=True):
    """A conversion's source, and how to read it."""

    given: object
    options: SourceOptions
    prefers_folder: bool = True  # for a new target without a suffix, even with no side files

    def open(self, folder: Folder | None) -> Catalog:
        """Open the checkpoint in one of the model's folders, or else the source itself."""
        given = self.given if folder is None else folder
        if folder is not None and (files := self._files_in(folder)):
            given = Entries(folder, files)
        # A conversion is the cure for trailing bytes, so it alone takes them.
        catalog = open_source(given, self.options, drops_trailing=True)
        catalog.warn()
        return catalog

    def _files_in(self, folder: Folder) -> list[str]:
        """Empty where a load of the folder would choose well."""
        format = formats.by_name(self.options.format)
        if files := variant_in(folder, self.options.variant, format):
            return files
        names = sorted(folder.contents()[0])
        if side_files.CONFIG not in names:
            return []
        shards = functools.partial(indexed_files, folder)
        visible = [name for name in names if not name.startswith(".")]
        found = discovery.candidates(visible, format, shards)
        main = [files for files in found if model_folder.is_main(files[0])]
        others = [files[0] for files in found if files not in main]
        if len(main) != 1 or not others:
            return []
        warn(f"{printable(folder.name)}: it also holds {listing(others)}, which is left out")
        return main[0]


def weights_of(catalog: Catalog, path: str, io: str) -> Weights:
    tensors = lazy_tensors(catalog, io)
    return Weights(path=path, name=catalog.name, tensors=tensors, facts=facts_of(catalog))

"""`quantize_like=`: the last edit of a conversion, and the files that describe its result."""

import contextlib
import json
from collections.abc import Sequence

import msgspec

from tensorhaul._catalog import model_folder
from tensorhaul._common.text.messages import listing, printable, warn
from tensorhaul._convert import embeddings, quantized_warnings, side_files
from tensorhaul._convert.model_source import ModelSource
from tensorhaul._convert.models.places import are_equal
from tensorhaul._convert.side_files import CONFIG, SideFile
from tensorhaul._convert.weights import Weights
from tensorhaul._kernels.encoding import Squares
from tensorhaul._lazy.tensor import LazyTensor
from tensorhaul._quantization import config as quantization
from tensorhaul._quantization.reference import Reference
from tensorhaul._quantization.requantized import Requantized
from tensorhaul._read.leaves import stored_io
from tensorhaul._write.target import SaveTarget


class Quantizing:
    """Creation opens the reference, which `cleanup` closes."""

    def __init__(
        self, reference: ModelSource, cleanup: contextlib.ExitStack, is_cast: bool
    ) -> None:
        """If the result `is_cast`, its plain tensors do not have the reference's dtypes."""
        self._keys = quantization.KEYS if is_cast else (*quantization.KEYS, *side_files.DTYPE_KEYS)
        folder = model_folder.folder_of(reference.given)
        catalog = cleanup.enter_context(contextlib.closing(reference.open(folder)))
        self._name = printable(catalog.name)
        self._reference = Reference(catalog, stored_io(reference.options.io))
        place = catalog.files[0].place
        self._folder = None if place is None else place[0]
        self.given = reference.given
        self._weights: list[Requantized] = []

    def applied(self, parts: Sequence[Weights]) -> Weights:
        weights, *others = parts
        if others or weights.path:
            cure = f"name one of its subfolders, such as {weights.path!r}"
            raise ValueError(f"{printable(weights.name)}: it is a pipeline; {cure}")
        tensors = {name: tensor._expression for name, tensor in self._untied(weights).items()}
        result = self._reference.applied(tensors, weights.name, is_partial=bool(weights.left_out))
        self._weights = result.weights
        if result.carried:
            warn(
                f"{self._name}: its scales of activations and of the cache, "
                f"{listing(result.carried, 2)}, are carried over, and were calibrated for it",
                UserWarning,
            )
        quantized = weights.with_tensors({n: LazyTensor(e) for n, e in result.tensors.items()})
        facts = msgspec.structs.replace(quantized.facts, scales=result.parts)
        return msgspec.structs.replace(quantized, facts=facts)

    def squares(self) -> dict[str, Squares | None]:
        """For each weight that this process wrote; None for one that kept the reference's bytes."""
        found: dict[str, Squares | None] = {}
        for weight in self._weights:
            if weight.was_written and (weight.is_unchanged() or weight.squares()):
                found[weight.name] = weight.squares()
        return found

    def _untied(self, weights: Weights) -> dict[str, LazyTensor]:
        """Of a tied head and embedding, either checkpoint may store only one."""
        tensors = dict(weights.tensors)
        embedding = embeddings.input_name(tensors)
        if embedding is None:
            return tensors
        for name in filter(embeddings.is_head, weights.tensors):
            if name not in self._reference.names and are_equal(tensors[name], tensors[embedding]):
                del tensors[name]
        if self._folder is not None and not weights.left_out:
            config = quantization.read_if_there(self._folder, CONFIG) or {}
            if config.get("tie_word_embeddings"):
                for name in filter(embeddings.is_head, self._reference.names):
                    tensors.setdefault(name, tensors[embedding])
        return tensors

    def side_files(
        self, own: list[SideFile], parts: Sequence[model_folder.Part], target: SaveTarget
    ) -> list[SideFile]:
        """The source's `own` files, with the reference's description of the quantisation."""
        if self._folder is None or self._reference.settings is None:
            return own
        if not target.is_folder:
            warn(f"{printable(target.name)} needs the config of {self._name}; a folder gets it")
            return own
        theirs = model_folder.parts_of(self._folder)[0].side_files
        files = {file.path: file for file in own}
        source = next((part for part in parts if CONFIG in part.side_files), None)
        for name in theirs:
            is_settings = name in quantization.FILES or name == quantization.PARAMS
            if is_settings or (source is None and name not in files):
                files[name] = SideFile(name, self._folder)
        if source is not None and CONFIG in theirs:
            with contextlib.closing(
                files.get(CONFIG, SideFile(CONFIG, source.side_folder)).open()
            ) as store:
                config = json.loads(store.read(0, store.size or 0))
            reference = model_folder.read_config(self._folder, CONFIG)
            config = quantization.with_keys_of(config, reference, self._keys)
            files[CONFIG] = SideFile(CONFIG, self._folder, side_files.encoded(config))
        quantized_warnings.of_stale_files(target, "", brought=files)
        return list(files.values())

"""`quantize_like=`: the last edit of a conversion, and the files that describe its result."""

import contextlib
import functools
import json
from collections.abc import Collection, Sequence

import msgspec

from tensorhaul._catalog import model_folder
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.messages import listing, printable, warn
from tensorhaul._common.text.patterns import Rule
from tensorhaul._common.values.dtypes import DType
from tensorhaul._convert import embeddings, experts, quantized_warnings, side_files, tokenizer_files
from tensorhaul._convert.model_source import ModelSource
from tensorhaul._convert.models.places import are_equal
from tensorhaul._convert.side_files import CONFIG, SideFile
from tensorhaul._convert.weights import Weights
from tensorhaul._kernels.encoding import Squares
from tensorhaul._lazy.tensor import LazyTensor
from tensorhaul._quantization import config as quantization
from tensorhaul._quantization.config import Settings
from tensorhaul._quantization.reference import Reference
from tensorhaul._quantization.requantized import Requantized
from tensorhaul._read.leaves import stored_io
from tensorhaul._storage.folder import Folder
from tensorhaul._write.target import SaveTarget

_RECIPE = "recipe.yaml"  # llm-compressor's record of what it did
_TIE = "tie_word_embeddings"
_EXPERT_DTYPE = "expert_dtype"  # DeepSeek-V4's loaders choose the experts' scheme by it


class Quantizing:
    """Creation opens the reference, which `cleanup` closes."""

    def __init__(self, reference: ModelSource, cleanup: contextlib.ExitStack) -> None:
        folder = model_folder.folder_of(reference.given)
        catalog = cleanup.enter_context(contextlib.closing(reference.open(folder)))
        self._name = printable(catalog.name)
        self._reference = Reference(catalog, stored_io(reference.options.io))
        place = catalog.files[0].place
        self._folder = None if place is None else place[0]
        self.given = reference.given
        self.names = self._reference.names
        # Mistral's loaders look only for files of this name.
        self.stem = "consolidated" if place and quantization.is_mistrals(place[1]) else None
        self._weights: list[Requantized] = []
        self._may_have_own_head = False

    @functools.cached_property
    def _side_names(self) -> list[str]:
        """Those of the reference's side files. Its folder may be remote, so it is listed once."""
        assert self._folder is not None
        return model_folder.parts_of(self._folder)[0].side_files

    def applied(
        self,
        parts: Sequence[Weights],
        folder: Folder | None,
        unwanted: set[str],
        casts: Rule[DType | None],
    ) -> Weights:
        """`folder` has the source's config. Of the reference's names, the `unwanted` may lack."""
        weights, *others = parts
        if others or weights.path:
            cure = f"name one of its subfolders, such as {weights.path!r}"
            raise ValueError(f"{printable(weights.name)}: it is a pipeline; {cure}")
        unwanted = unwanted | set(weights.left_out)
        tensors = experts.laid_out_like(self._with_its_heads(weights, folder), self.names)
        result = self._reference.applied(
            {name: tensor._expression for name, tensor in tensors.items()},
            weights.name,
            unwanted=unwanted,
            is_cast=casts,
        )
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

    def around_a_file(self, source: Catalog) -> list[model_folder.Part]:
        """Of what lies beside a source's file: its tokenizer, and its own of the reference's files.

        That may be any folder, so nothing else is taken for the model's.
        """
        place = source.files[0].place if source.files else None
        if place is None or self._folder is None:
            return []
        folder = place[0]
        names = set(self._side_names)
        names.update(tokenizer_files.names_in(folder))
        if "model_type" not in (_config_in(folder) or ()):
            names.discard(CONFIG)
        own = sorted(filter(folder.has, names))
        return [model_folder.Part("", folder, [], own, is_converted=True, side_folder=folder)]

    def squares(self) -> dict[str, Squares | None]:
        """For each weight that this process wrote; None for one that kept the reference's bytes."""
        found: dict[str, Squares | None] = {}
        for weight in self._weights:
            squares = weight.squares()
            if weight.was_written and (weight.is_unchanged() or squares):
                found[weight.name] = squares
        return found

    def warn_of_lost_changes(self) -> None:
        """Call it after the writing. One weight's estimate is rough, so most have to agree."""
        changed = [weight for weight in self._weights if weight.squares()]
        lost = [weight.name for weight in changed if weight.loses_its_change()]
        if 2 * len(lost) > len(changed):
            warn(
                f"{self._name}: {listing(lost, 2)} changed by much less than a step of its codes, "
                "so rounding undid most of the tuning. Merge into the base as it was before it was "
                "quantised, or keep the result unquantised."
            )

    def _with_its_heads(self, weights: Weights, folder: Folder | None) -> dict[str, LazyTensor]:
        """Of a tied head and embedding, either checkpoint may store only one."""
        tensors = dict(weights.tensors)
        embedding = embeddings.tied_name(tensors)
        if embedding is None:
            self._may_have_own_head = any(map(embeddings.is_head, tensors))
            return tensors
        for name in filter(embeddings.may_be_tied, weights.tensors):
            if name == embedding:
                continue
            if not are_equal(tensors[name], tensors[embedding]):
                self._may_have_own_head |= embeddings.is_head(name)
            elif name not in self.names:
                del tensors[name]
        lost = list(filter(embeddings.is_head, weights.left_out))
        their_heads = list(filter(embeddings.is_head, self.names))
        if lost and not their_heads and not any(map(embeddings.is_head, weights.tensors)):
            warn(
                f"{printable(weights.name)}: without {listing(lost)}, the result's head is its "
                "embedding; a head that was trained apart needs a reference that stores one"
            )
        own_config = _config_in(folder)
        config = own_config or _config_in(self._folder)
        tie = None if config is None else _tie_of(config)
        if self._may_have_own_head and their_heads and tie and not own_config:
            warn(
                f"{printable(weights.name)}: its head is not its embedding, but the config of "
                f"{self._name} ties them; set {_TIE} to false in the result's"
            )
        # transformers leaves the key out of a config if it is true.
        if config and tie is not False and not (lost and weights.adapted):
            for name in their_heads:
                tensors.setdefault(name, tensors[embedding])
        return tensors

    def side_files(
        self,
        own: list[SideFile],
        parts: Sequence[model_folder.Part],
        target: SaveTarget,
        dtype: DType | None,
    ) -> list[SideFile]:
        """The source's `own` files, with the reference's description of the quantisation.

        `dtype` is that of the plain tensors, if they were cast.
        """
        if self._folder is None or self._reference.settings is None:
            return own
        if not target.is_folder:
            warn(f"{printable(target.name)} needs the config of {self._name}; a folder gets it")
            return own
        # In place, the source's files that stay as they are are not among `own`.
        sources = {name: SideFile(name, p.side_folder) for p in parts for name in p.side_files}
        files = {file.path: file for file in own}
        sources |= files
        for name in self._side_names:
            theirs = SideFile(name, self._folder)
            if name in side_files.CONFIGS:
                config = self._joined(_settings_in(sources.get(name, theirs)), theirs, dtype)
                files[name] = SideFile(name, self._folder, side_files.encoded(config))
            elif name in (*quantization.FILES, _RECIPE) or _is_lacking(name, sources):
                files[name] = theirs
        if any(target.is_at(part.folder) for part in parts) and _has_two_copies(target):
            files.pop(quantization.PARAMS if self.stem is None else CONFIG, None)
        quantized_warnings.of_stale_files(target, "", brought=files)
        return list(files.values())

    def _joined(self, config: Settings, theirs: SideFile, dtype: DType | None) -> Settings:
        """The source's config, with what the reference's says of how the tensors are stored."""
        reference = _settings_in(theirs)
        keys: tuple[str, ...] = quantization.KEYS
        if theirs.path != CONFIG:
            return quantization.with_keys_of(config, reference, ("quantization", *keys))
        keys += (*side_files.DTYPE_KEYS, _EXPERT_DTYPE)
        if not self._may_have_own_head or _tie_of(reference) is False:
            keys += (_TIE,)
        joined = quantization.with_keys_of(config, reference, keys)
        return joined if dtype is None else side_files.with_dtype(joined, dtype)


def _is_lacking(name: str, sources: Collection[str]) -> bool:
    """Whether a source with these side files needs the reference's of that name."""
    if CONFIG in sources or name in sources:
        return False
    # The reference's chat template would win over the one in this file.
    return not ("tokenizer_config.json" in sources and name.startswith("chat_template."))


def _has_two_copies(target: SaveTarget) -> bool:
    """Mistral publishes its weights twice, and each copy has a config of its own."""
    names = [name for name in target.as_listed().names() if name.endswith(".safetensors")]
    return set(map(quantization.is_mistrals, names)) == {True, False}


def _tie_of(config: Settings) -> bool | None:
    for level in quantization.levels_of(config):
        if _TIE in level:
            return bool(level[_TIE])
    return None


def _config_in(folder: Folder | None) -> Settings | None:
    return None if folder is None else quantization.read_if_there(folder, CONFIG)


def _settings_in(file: SideFile) -> Settings:
    if file.edited is not None:
        return dict(json.loads(file.edited))
    if file.path == quantization.PARAMS:
        return quantization.read_params(file.folder)
    return model_folder.read_config(file.folder, file.path)

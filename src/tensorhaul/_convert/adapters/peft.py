"""Reads a PEFT adapter. What would need more than a sum to merge is refused by name."""

import itertools
import math
import re
from collections.abc import Iterator

from tensorhaul._common.text.errors import NoMatchError, UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote
from tensorhaul._common.values.tensors import Shape
from tensorhaul._convert.adapters.adapter import Adapter, Edits, Saved, Tokens, Update
from tensorhaul._convert.adapters.alpha_patterns import AlphaPatterns
from tensorhaul._convert.adapters.peft_config import CONFIG, TASKS, AdapterConfig
from tensorhaul._convert.adapters.peft_tensors import Layer, sorted_tensors
from tensorhaul._convert.models.choosing import model_for
from tensorhaul._convert.models.model import Base, Config, Model, Training
from tensorhaul._formats.base import bad_file
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors
from tensorhaul._storage.folder import Folder

FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_NAMES = ("weight", "in_proj_weight")
_MOST_UNORDERED = 5  # parameters of one module that are told apart by their shapes


class PeftAdapter(Adapter):
    def __init__(
        self, name: str, folder: Folder, config: AdapterConfig, tensors: LazyTensors, beside: Config
    ) -> None:
        """`beside` is a model's config.json in the adapter's folder."""
        super().__init__(name, folder, config.base_model_name_or_path)
        self._config = config
        self._tensors = sorted_tensors(tensors, name)
        self._copied_modules = set(config.modules_to_save or ())
        self._copied_lengths = set(map(len, self._copied_modules))
        self._targeted_parameters = set(config.target_parameters or ())
        try:
            self._alphas = AlphaPatterns(config.alpha_pattern or {}, config.lora_alpha)
        except re.error as error:
            cause = f"its alpha_pattern is not valid: {printable(str(error))}. Correct it."
            raise bad_file(name, cause) from None
        self._depths: dict[str, list[int]] = {}  # by module, the innermost wrapper's first
        for layer, parts in sorted(self._tensors.layers.items(), key=lambda item: -item[0].depth):
            self._check(layer.module, parts)
            self._depths.setdefault(layer.module, []).append(layer.depth)
        whole = self._tensors.originals | self._tensors.saved
        class_name = (config.auto_mapping or {}).get("base_model_class")
        self._training = Training(
            source=name,
            task=config.task_type if config.task_type in TASKS else None,
            class_name=str(class_name) if class_name else None,
            layers=[*self._depths, *self._tensors.tokens],
            saved={name: tensor.shape for name, tensor in whole.items()},
            config=beside,
        )

    def _check(self, module: str, parts: dict[str, LazyTensor]) -> None:
        down, up = (parts[part].shape if part in parts else () for part in ("down", "up"))
        if len(down) < 2 or len(up) < 2 or down[0] != up[1] or down[0] == 0:
            cause = f"{quote(module)} lacks a lora_A and a lora_B of one rank. Save it again."
            raise bad_file(self.name, cause)
        for setting, part in (("use_dora", "magnitude"), ("lora_bias", "bias")):
            if getattr(self._config, setting) and part not in parts:
                cause = f"{setting} is on, but {quote(module)} has no {part}"
            elif part in parts and not getattr(self._config, setting):
                cause = f"{setting} is off, but {quote(module)} has a {part}"
            else:
                continue
            raise self._contradiction(cause)

    def _contradiction(self, cause: str) -> Exception:
        return bad_file(self.name, f"{cause}. Use the {CONFIG} that was saved with it.")

    def fitted_to(self, base: Base) -> tuple[Model, Edits]:
        model = model_for(base, self._training)
        updates = []
        for module in self._depths:
            if targeted := self._targeted_in(model, module):
                updates += self._parameter_updates(model, base, module, targeted)
            else:
                updates.append(self._layer_update(model, base, module))
        saved = list(self._saved(model, base))
        return model, Edits(saved, self._tokens(model, base), updates)

    def _saved(self, model: Model, base: Base) -> Iterator[Saved]:
        for name, tensor in self._tensors.originals.items():
            yield Saved(self.parameter(model, base, name), tensor, is_copy=False)
        for name, tensor in self._tensors.saved.items():
            yield Saved(self.parameter(model, base, name), tensor, self._is_copy(name))

    def _is_copy(self, name: str) -> bool:
        """PEFT copies each module whose path ends with one of `modules_to_save`."""
        parents = [name[:end] for end, character in enumerate(name) if character == "."]
        endings = (parent[-length:] for parent in parents for length in self._copied_lengths)
        return not self._copied_modules.isdisjoint(endings)

    def _tokens(self, model: Model, base: Base) -> list[Tokens]:
        """The input embedding's tokens also reach the layers tied to it that have no others."""
        if self._config.trainable_token_indices and not self._tensors.tokens:
            raise self._contradiction("trainable_token_indices is set, but it has no such tokens")
        found = {}
        for module, rows in self._tensors.tokens.items():
            name = self.parameter(model, base, f"{module}.weight")
            self._check_plain(model, name)
            found[name] = Tokens(name, self._token_indices(module, rows), rows, follows_ties=False)
        is_for_input = isinstance(self._config.trainable_token_indices, list)
        for name, tokens in list(found.items()):
            if name not in found or not (is_for_input or model.is_input_embedding(name)):
                continue
            tied = [other for other in model.ties_of(name) if other in found]
            if all(found[other].indices == tokens.indices for other in tied):
                for other in tied:
                    del found[other]
                found[name] = tokens._replace(follows_ties=True)
        return list(found.values())

    def _token_indices(self, module: str, rows: LazyTensor) -> list[int]:
        setting = self._config.trainable_token_indices or []
        if isinstance(setting, dict):
            own = [ids for key, ids in setting.items() if f".{module}".endswith(f".{key}")]
            # A tied head is saved with the embedding's tokens, though the setting leaves it out.
            indices = (own or list(setting.values()) or [[]])[0]
        else:
            indices = setting
        is_valid = len(set(indices)) == len(indices) and min(indices, default=-1) >= 0
        if not is_valid or rows.shape[:1] != (len(indices),):
            cause = f"trainable_token_indices does not name each row of {quote(module)} once"
            raise self._contradiction(cause)
        return indices

    def _check_plain(self, model: Model, name: str) -> None:
        if model.does_more(name):
            raise UnsupportedError(
                f"{self.where}: the layer of {quote(name)} does more than apply that weight, so no "
                "merge can give its outputs; keep it as an adapter"
            )

    def _scaling(self, path: str, rank: int) -> float:
        return self._alphas.of(path) / (math.sqrt(rank) if self._config.use_rslora else rank)

    def _layer_update(self, model: Model, base: Base, module: str) -> Update:
        found = (model.find(f"{module}.{last}") for last in _WEIGHT_NAMES)
        name = next(filter(None, found), None)
        if name is None:
            raise self.lacking(model, base, f"{module}.weight")
        if self._depths[module] != [0]:
            raise self._contradiction(f"{quote(module)} has more updates than target_parameters")
        self._check_plain(model, name)
        parts = self._tensors.layers[Layer(module, 0)]
        rank = parts["down"].shape[0]
        down = parts["down"].reshape(rank, -1)
        up = parts["up"].reshape(-1, rank)
        bias = None
        if "bias" in parts:
            last = name.rpartition(".")[2].removesuffix("weight") + "bias"
            if (bias_name := model.find(f"{module}.{last}")) is None:
                cause = f"lora_bias is on, but {quote(module)} has no bias to add it to"
                raise NoMatchError(f"{self.where}: {cause}; keep it as an adapter")
            bias = bias_name, parts["bias"]
        # The `out_proj` of a MultiheadAttention is adapted with that, and by its settings.
        parent = module.removesuffix(".out_proj")
        is_embedding = module in self._tensors.embeddings
        shape = up.shape[0], down.shape[1]
        return Update(
            name=name,
            up=up,
            down=down,
            scaling=self._scaling(parent if parent in self._depths else module, rank),
            has_inputs_first=is_embedding or self._has_inputs_first(model, base, name, shape),
            magnitude=parts.get("magnitude"),
            bias=bias,
        )

    def _has_inputs_first(self, model: Model, base: Base, name: str, update: Shape) -> bool:
        """The config has one flag, which the last layer set, so it is the last resort."""
        if model.is_quantized(name):
            raise self.quantized(name)
        weight = model.value(name)
        if weight is not None and len(weight.shape) != 2:
            return False
        if weight is not None and update[0] != update[1] and weight.shape == update[::-1]:
            return True
        if update[0] != update[1]:
            return False
        known = model.has_inputs_first(name)
        return self._config.fan_in_fan_out if known is None else known

    def _targeted_in(self, model: Model, module: str) -> list[str]:
        """The paths of the module's parameters that `target_parameters` names."""
        if not self._targeted_parameters:
            return []
        targeted = []
        for last in model.parameters_of(module):
            parts = [*module.split("."), last]
            endings = (".".join(parts[start:]) for start in range(len(parts)))
            if not self._targeted_parameters.isdisjoint(endings):
                targeted.append(f"{module}.{last}")
        return targeted

    def _parameter_updates(
        self, model: Model, base: Base, module: str, paths: list[str]
    ) -> list[Update]:
        """The file does not say which update is for which parameter; PEFT takes them in order."""
        layers = [self._tensors.layers[Layer(module, depth)] for depth in self._depths[module]]
        if len(layers) != len(paths):
            cause = f"{quote(module)} has {len(layers)} updates for {listing(paths)}"
            raise self._contradiction(cause)
        names = {path: self.parameter(model, base, path) for path in paths}
        shapes = {path: self.weight(model, base, name).shape for path, name in names.items()}
        if not model.knows_order() and len(paths) > 1:
            paths = self._in_order_of_shapes(model, layers, shapes)
        pairs = list(zip(paths, layers, strict=True))
        for path, parts in pairs:
            if not _layouts_that_fit(parts, shapes[path]):
                own = parts["up"].shape[0], parts["down"].shape[1]
                raise self.misfit(names[path], own, shapes[path])
        updates = []
        for path, parts in pairs:
            layouts = _layouts_that_fit(parts, shapes[path])
            if len(layouts) > 1:
                others = [_layouts_that_fit(p, shapes[n]) for n, p in pairs if len(shapes[n]) == 3]
                layouts = min(others, key=len)  # PEFT treats all of a module's stacks alike
            if len(layouts) > 1:
                layouts = [self._square_layout(model, names[path])]
            updates.append(self._stacked(path, names[path], parts, shapes[path], layouts[0]))
        return updates

    def _in_order_of_shapes(
        self, model: Model, layers: list[dict[str, LazyTensor]], shapes: dict[str, Shape]
    ) -> list[str]:
        orders = []
        if len(shapes) <= _MOST_UNORDERED:
            for order in itertools.permutations(shapes):
                pairs = zip(layers, order, strict=True)
                if all(_layouts_that_fit(parts, shapes[path]) for parts, path in pairs):
                    orders.append(list(order))
        if len(orders) != 1:
            cause = f"the shapes do not tell which update is for which of {listing(shapes)}"
            raise UnsupportedError(f"{self.where}: {cause}; {model.cure}")
        return orders[0]

    def _square_layout(self, model: Model, name: str) -> bool:
        """Whether PEFT took a stack of square matrices for (in, out). It changed its mind twice."""
        version = tuple(map(int, re.findall(r"\d+", self._config.peft_version or "")[:3]))
        if version < (0, 19, 0):
            return True
        is_transposed = model.has_inputs_first(name)
        if is_transposed is None:
            cause = f"the layout of the square experts in {quote(name)} is not known"
            raise UnsupportedError(f"{self.where}: {cause}; {model.cure}")
        return is_transposed != (version == (0, 19, 0))

    def _stacked(
        self, path: str, name: str, parts: dict[str, LazyTensor], shape: Shape, is_flipped: bool
    ) -> Update:
        """lora_A has one expert's rows after another's. In lora_B, the experts alternate."""
        down = parts["down"]
        up = parts["up"]
        if len(shape) == 3:
            experts = shape[0]
            down = down.reshape(experts, -1, down.shape[1])
            up = up.reshape(up.shape[0], -1, experts).transpose(2, 0, 1)
        scaling = self._scaling(path, down.shape[-2])
        return Update(name=name, up=up, down=down, scaling=scaling, has_inputs_first=is_flipped)


def _layouts_that_fit(parts: dict[str, LazyTensor], shape: Shape) -> list[bool]:
    """False if the update fits a parameter as (out, in), and True if it does as (in, out)."""
    rank, *inputs = parts["down"].shape
    update = parts["up"].shape[0], math.prod(inputs)
    if len(shape) == 2:
        return [False] if shape == update else []
    if len(shape) != 3 or shape[0] == 0 or rank % shape[0]:
        return []
    return [flip for flip in (False, True) if shape[1:] == (update[::-1] if flip else update)]

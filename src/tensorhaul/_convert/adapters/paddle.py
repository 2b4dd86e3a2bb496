"""Reads a LoRA of PaddleNLP or PaddleFormers, for a base in Paddle's layout or in torch's."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import quote
from tensorhaul._convert.adapters.adapter import Adapter, Edits, Saved, Update, swapped
from tensorhaul._convert.adapters.paddle_config import CONFIG, USE_PADDLE, LoraConfig
from tensorhaul._convert.adapters.paddle_fusion import Fusions, UnknownFusionError
from tensorhaul._convert.models.by_names import NamedModel
from tensorhaul._convert.models.model import Base, Config, Model, Training
from tensorhaul._convert.models.places import are_equal
from tensorhaul._formats.base import bad_file
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors
from tensorhaul._storage.folder import Folder

# In the order in which the libraries look for them.
FILES = (
    "peft_model.safetensors.index.json",
    "peft_model.safetensors",
    "peft_model.pdparams.index.json",
    "lora_model_state.pdparams",
)
# `X.lora_A` is for `X.weight`, and `W_lora_A` for a bare parameter `W`.
_PART = re.compile(r"(?s)(?P<stem>.+)(?P<joint>[._])lora_(?P<part>[^.]+)")


class _Factors(NamedTuple):
    """A stored tensor's share of an update."""

    name: str
    up: LazyTensor
    down: LazyTensor


class PaddleAdapter(Adapter):
    def __init__(
        self, name: str, folder: Folder, config: LoraConfig, tensors: LazyTensors, beside: Config
    ) -> None:
        """`beside` is a model's config.json in the adapter's folder."""
        super().__init__(name, folder, config.base_model_name_or_path)
        self._config = config
        self._beside = beside
        self._saved: LazyTensors = {}
        layers: dict[str, dict[str, LazyTensor]] = {}
        for key, tensor in tensors.items():
            if found := _PART.fullmatch(key):
                weight = found["stem"] + (".weight" if found["joint"] == "." else "")
                layers.setdefault(weight, {})[found["part"]] = tensor
            else:
                self._saved[key] = tensor
        if not layers:
            raise bad_file(name, "it has no tensor named like lora_A. Save it with its LoRAModel.")
        self._layers = [self._factors(weight, parts) for weight, parts in layers.items()]
        self._convolutions = {name for name, parts in layers.items() if _is_convolution(parts)}

    def _factors(self, name: str, parts: dict[str, LazyTensor]) -> _Factors:
        expected = {"A", "B", "AB"} if self._config.lora_use_mixer else {"A", "B"}
        if not {"A", "B"} <= parts.keys() <= expected:
            cause = f"{quote(name)} has the parts {sorted(parts)}, and not {sorted(expected)}"
            raise bad_file(self.name, f"{cause}. Use the {CONFIG} that was saved with it.")
        first = parts["A"]
        second = parts["B"]
        rank = self._config.r * (2 if self._config.loraga else 1)
        if _is_convolution(parts):
            down = first.reshape(first.shape[0], -1)
            up = second.reshape(second.shape[0], -1)
        elif len(first.shape) in (2, 3) and first.shape[:-2] == second.shape[:-2] != second.shape:
            down = swapped(first)
            up = swapped(second)
        else:
            raise bad_file(self.name, f"{quote(name)} has no matrices as factors. Save it again.")
        if not 0 < rank == down.shape[-2] == up.shape[-1]:
            cause = f"the factors of {quote(name)} do not have the rank r={self._config.r}"
            raise bad_file(self.name, f"{cause}. Use the {CONFIG} that was saved with it.")
        if "AB" in parts:
            down = swapped(parts["AB"]) @ down
        return _Factors(name, up, down)

    def fitted_to(self, base: Base) -> tuple[Model, Edits]:
        training = Training(
            source=self.name,
            layers=[layer.name.rpartition(".")[0] for layer in self._layers],
            saved={name: tensor.shape for name, tensor in self._saved.items()},
            renames_prefix=True,
        )
        model = NamedModel(base, training, USE_PADDLE)
        fusions = Fusions(model, [base.config or {}, self._beside])
        is_torchs = self._is_in_torchs_layout(model, base, fusions)
        try:
            updates = list(self._updates(model, base, fusions, is_torchs))
            saved = list(self._replacements(model, base, fusions, is_torchs))
        except UnknownFusionError as error:
            raise UnsupportedError(f"{self.where}: {error}; {USE_PADDLE}") from None
        return model, Edits(saved, [], updates)

    def _is_in_torchs_layout(self, model: Model, base: Base, fusions: Fusions) -> bool | None:
        """Shapes come first, since a file's label may be stale. None if nothing tells."""
        for layer in self._layers:
            if len(layer.up.shape) > 2 or layer.name in self._convolutions:
                continue
            inputs = layer.down.shape[1]
            for name in fusions.stored_names(layer.name):
                shape = self.weight(model, base, name).shape
                if len(shape) == 2 and shape.count(inputs) == 1:
                    return shape[1] == inputs
        width = (base.config or {}).get("hidden_size")
        for name, tensor in base.tensors.items():
            if name.endswith(".up_proj.weight") and tensor.shape.count(width) == 1:
                return tensor.shape[-1] == width
        return {"torch": True, "paddle": False}.get(base.convention or "")

    def _needing_layout(self, is_torchs: bool | None, name: str) -> bool:
        if is_torchs is None:
            raise UnsupportedError(
                f"{self.where}: {quote(name)} is square, and nothing tells whether the base has "
                "torch's layout or Paddle's; label it with `tensorhaul meta BASE --set format=pt` "
                "for torch's, or `format=np` for Paddle's"
            )
        return is_torchs

    def _updates(
        self, model: Model, base: Base, fusions: Fusions, is_torchs: bool | None
    ) -> Iterator[Update]:
        config = self._config
        for layer in self._layers:
            is_convolution = layer.name in self._convolutions
            # The libraries' convolutions ignore `rslora`.
            divisor = math.sqrt(config.r) if config.rslora and not is_convolution else config.r
            if not fusions.stored_names(layer.name):
                raise self.lacking(model, base, layer.name)
            for name, up, expert in fusions.shares(layer.name, layer.up):
                down = layer.down if expert is None else layer.down[expert]
                shape = self.weight(model, base, name).shape
                if is_convolution:
                    has_inputs_first = False
                elif up.shape[-2] != down.shape[-1]:
                    has_inputs_first = shape[-2:] == (down.shape[-1], up.shape[-2])
                elif len(shape) == 3:  # the libraries load a stack as it is stored
                    has_inputs_first = True
                else:
                    has_inputs_first = not self._needing_layout(is_torchs, name)
                yield Update(
                    name=name,
                    up=up,
                    down=down,
                    scaling=config.lora_alpha / divisor,
                    has_inputs_first=has_inputs_first,
                )

    def _replacements(
        self, model: Model, base: Base, fusions: Fusions, is_torchs: bool | None
    ) -> Iterator[Saved]:
        """Biases and modules that were trained whole."""
        for own_name, tensor in self._saved.items():
            if fusions.is_stored_apart(own_name):
                outputs_first = tensor.reshape(-1, 1) if len(tensor.shape) == 1 else swapped(tensor)
                for name, part, _ in fusions.shares(own_name, outputs_first):
                    own = part.reshape(-1) if len(tensor.shape) == 1 else swapped(part)
                    yield self._replacement(model, name, own, is_torchs, is_linear=True)
            else:
                name = self.parameter(model, base, own_name)
                yield self._replacement(model, name, tensor, is_torchs, is_linear=False)

    def _replacement(
        self, model: Model, name: str, tensor: LazyTensor, is_torchs: bool | None, is_linear: bool
    ) -> Saved:
        old = model.value(name)
        if len(tensor.shape) != 2 or is_torchs is False:
            return Saved(name, tensor, is_copy=False)
        if old is not None and tensor.shape[0] != tensor.shape[1]:
            # Its vocabulary or its labels may differ, but its width does not.
            is_flipped = tensor.shape[0] == old.shape[-1] and tensor.shape != old.shape
            return Saved(name, tensor.T if is_flipped else tensor, is_copy=False)
        if is_linear and self._needing_layout(is_torchs, name):
            return Saved(name, tensor.T, is_copy=False)
        if old is None and any(are_equal(tensor, self._saved[n]) for n in self._known(model)):
            return Saved(name, tensor, is_copy=False)  # a tied head
        raise UnsupportedError(
            f"{self.where}: nothing tells whether its {quote(name)} is transposed in a base that "
            f"has torch's layout; {USE_PADDLE}"
        )

    def _known(self, model: Model) -> Iterator[str]:
        """Its saved tensors that the base has."""
        for name in self._saved:
            if model.value(model.find(name) or name) is not None:
                yield name


def _is_convolution(parts: dict[str, LazyTensor]) -> bool:
    return all(len(tensor.shape) == 4 for tensor in parts.values())

"""Paddle's libraries fuse and stack layers in memory that a base's file may store apart."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorhaul._common.text.messages import quote
from tensorhaul._convert.models.model import Config, Model
from tensorhaul._lazy.tensor import LazyTensor

_ATTENTION = "qkv_proj"
_PARTS = {
    _ATTENTION: ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "gate_up_fused_proj": ("gate_proj", "up_proj"),
    "up_gate_proj": ("gate_proj", "up_proj"),  # whatever its name says
}


class UnknownFusionError(Exception):
    pass


class Share(NamedTuple):
    """The rows of a fused layer's tensor that belong to a stored one."""

    name: str
    rows: LazyTensor
    expert: int | None = None  # of a stack that is stored apart


class Fusions:
    def __init__(self, model: Model, configs: Sequence[Config]) -> None:
        self._model = model
        self._configs = configs

    def stored_names(self, name: str) -> list[str]:
        """What the base has for it: itself, or its parts. For a stack, the first expert's."""
        return self._itself(name) or self._parts(name) or self._of_expert(name, 0)

    def is_stored_apart(self, name: str) -> bool:
        return not self._itself(name) and bool(self.stored_names(name))

    def shares(self, name: str, rows: LazyTensor) -> Iterator[Share]:
        """`rows` has one for each of the layer's outputs, and may be a stack."""
        if not self.is_stored_apart(name):
            yield Share(self._itself(name)[0], rows)
        elif len(rows.shape) == 3:
            for expert in range(rows.shape[0]):
                names = self._of_expert(name, expert)
                if not names:
                    raise UnknownFusionError(f"the base lacks expert {expert} of {quote(name)}")
                for share in _halves_or_whole(names, rows[expert]):
                    yield share._replace(expert=expert)
        elif _layer(name) != _ATTENTION:
            yield from _halves_or_whole(self.stored_names(name), rows)
        else:
            yield from map(Share, self._parts(name), self._queries_keys_values(name, rows))

    def _queries_keys_values(self, name: str, rows: LazyTensor) -> list[LazyTensor]:
        """In memory, each key and value head follows the query heads that it serves."""
        heads = self._setting("num_attention_heads")
        groups = self._setting("num_key_value_heads") or heads
        if not heads or heads % groups or rows.shape[0] % (heads + 2 * groups):
            raise UnknownFusionError(
                f"{quote(name)} is fused by heads, and no config.json beside the base or the "
                "adapter has a num_attention_heads that fits"
            )
        width = rows.shape[1]
        by_group = rows.reshape(groups, heads // groups + 2, -1, width)
        parts = by_group[:, :-2], by_group[:, -2], by_group[:, -1]
        return [part.reshape(-1, width) for part in parts]

    def _setting(self, key: str) -> int:
        for config in self._configs:
            for level in (config.get("text_config"), config):
                value = level.get(key) if isinstance(level, dict) else None
                if isinstance(value, int) and value > 0:
                    return value
        return 0

    def _all(self, names: Sequence[str]) -> list[str]:
        found = [self._model.find(name) for name in names]
        stored = [name for name in found if name and self._model.value(name) is not None]
        return stored if len(stored) == len(names) else []

    def _itself(self, name: str) -> list[str]:
        return self._all([name])

    def _parts(self, name: str) -> list[str]:
        module, _, last = name.rpartition(".")
        parent = module.removesuffix(_layer(name))
        return self._all([f"{parent}{part}.{last}" for part in _PARTS.get(_layer(name), ())])

    def _of_expert(self, stack: str, expert: int) -> list[str]:
        experts, _, layer = stack.rpartition(".")
        own = f"{experts}.{expert}.{layer}.weight"
        return self._itself(own) or self._parts(own)


def _layer(name: str) -> str:
    return name.rpartition(".")[0].rpartition(".")[2]


def _halves_or_whole(names: list[str], rows: LazyTensor) -> Iterator[Share]:
    size = rows.shape[0] // len(names)
    for number, name in enumerate(names):
        yield Share(name, rows[number * size : (number + 1) * size])

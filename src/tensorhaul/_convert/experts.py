"""Takes stacks of experts apart, as quantisers do that only know Linear layers."""

from collections.abc import Mapping

from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors


def laid_out_like(tensors: LazyTensors, reference: Mapping[str, StoredTensor]) -> LazyTensors:
    """With each stack in single experts, where the reference has those in its place."""
    result = dict(tensors)
    for name in tensors:
        if not name.endswith("experts.gate_up_proj") or name in reference:
            continue
        module = name.removesuffix("gate_up_proj")
        # transformers interleaves gate and up only where they have a bias, as in gpt-oss.
        if module + "down_proj" not in tensors or name + "_bias" in tensors:
            continue
        first = reference.get(module + "0.gate_proj.weight")
        if first is None or len(first.shape) != 2:
            continue
        experts = _one_by_one(tensors[name], tensors[module + "down_proj"], *first.shape)
        if experts:
            del result[name], result[module + "down_proj"]
            result |= {module + key: weight for key, weight in experts.items()}
    return result


def _one_by_one(gate_up: LazyTensor, down: LazyTensor, inner: int, hidden: int) -> LazyTensors:
    """Nothing, if the shapes do not fit. Together they always tell which way round stacks lie."""
    if len(down.shape) != 3:
        return {}
    count = down.shape[0]
    if (gate_up.shape, down.shape) == ((count, hidden, 2 * inner), (count, inner, hidden)):
        gate_up = gate_up.transpose(0, 2, 1)
        down = down.transpose(0, 2, 1)
    if (gate_up.shape, down.shape) != ((count, 2 * inner, hidden), (count, hidden, inner)):
        return {}
    weights = {}
    for number in range(count):
        weights[f"{number}.gate_proj.weight"] = gate_up[number, :inner]
        weights[f"{number}.up_proj.weight"] = gate_up[number, inner:]
        weights[f"{number}.down_proj.weight"] = down[number]
    return weights

"""Load and save a tensor type of your own."""

import dataclasses

import numpy as np

import tensorhaul


@dataclasses.dataclass
class Weight:
    values: np.ndarray


class WeightAdapter:
    name = "weight"

    def is_tensor(self, obj):
        return isinstance(obj, Weight)

    def from_numpy(self, array):
        return Weight(array)

    def to_numpy(self, tensor):
        return tensor.values


tensorhaul.register_framework(WeightAdapter())
data = tensorhaul.dumps({"w": Weight(np.arange(3.0))})
print(tensorhaul.load(data, "weight", dtype="float16"))

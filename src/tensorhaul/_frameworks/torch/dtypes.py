"""Between our dtypes and shapes, and torch's."""

import torch

from tensorhaul._common.values.dtypes import LABELS, DType
from tensorhaul._common.values.tensors import Shape, Tensor
from tensorhaul._frameworks.base import no_code_for

NATIVE: dict[DType, torch.dtype] = {
    dtype: getattr(torch, label)
    for dtype, label in {**LABELS, DType.F4: "float4_e2m1fn_x2"}.items()
    if hasattr(torch, label)
}
CODES = {native: dtype for dtype, native in NATIVE.items()}


def torch_shape(dtype: DType, shape: Shape) -> Shape:
    """A stored shape as torch has it. torch counts F4 values in pairs."""
    if dtype is DType.F4:
        return (*shape[:-1], shape[-1] // 2)
    return shape


def dtype_and_shape(tensor: Tensor) -> tuple[DType, Shape]:
    """The dtype and shape that a tensor is stored with, whether or not it has values."""
    dtype = CODES.get(tensor.dtype)
    if dtype is None:
        raise no_code_for(tensor.dtype)
    shape = tuple(tensor.shape)
    if dtype is DType.F4:
        shape = (*shape[:-1], shape[-1] * 2) if shape else (2,)
    return dtype, shape

"""Between our dtypes and Paddle's."""

from typing import Any

import paddle

from tensorhaul._common.values.dtypes import LABELS, DType

NATIVE: dict[DType, Any] = {
    dtype: getattr(paddle, label) for dtype, label in LABELS.items() if hasattr(paddle, label)
}
CODES = {native: dtype for dtype, native in NATIVE.items()}
NATIVE[DType.U16] = NATIVE[DType.BF16]  # Paddle's own convention

"""Paddle's layers, generators and dtypes in a training state."""

from typing import Any

import paddle

from tensorhaul._frameworks.paddle import optimizer
from tensorhaul._frameworks.paddle.scheduler import Scheduler
from tensorhaul._frameworks.roles import Convertible, Model, Role, Stateful

_GENERATOR_STATE = "generator state"
_DTYPES = {str(value): value for value in vars(paddle).values() if type(value) is paddle.dtype}
_core = paddle.base.core


def role(value: Any) -> Role | None:
    if isinstance(value, paddle.nn.Layer):
        return _model(value._layers if isinstance(value, paddle.DataParallel) else value)
    if isinstance(value, paddle.optimizer.Optimizer):
        return optimizer.role(value)
    if isinstance(value, paddle.optimizer.lr.LRScheduler):
        return Scheduler(value)
    if isinstance(value, _core.Generator):
        return Stateful(value, value.get_state, value.set_state, is_repeatable=True)
    if isinstance(value, _core.GeneratorState):
        fields = value.__getstate__()
        packed = tuple(bytes(field) if isinstance(field, list) else field for field in fields)
        return Convertible("paddle", _GENERATOR_STATE, packed)
    if isinstance(value, paddle.dtype) and str(value) in _DTYPES:
        return Convertible("paddle", "dtype", str(value))
    return None


def revive(kind: str, value: Any) -> Any:
    """None for a kind that is not known."""
    if kind == "dtype":
        return _DTYPES[value]
    if kind != _GENERATOR_STATE:
        return None
    state = _core.GeneratorState.__new__(_core.GeneratorState)
    state.__setstate__(tuple(list(field) if isinstance(field, bytes) else field for field in value))
    return state


def _model(layer: Any) -> Model:
    return Model(
        module=layer,
        state=layer.state_dict,
        buffers=lambda: {name for name, _ in layer.named_buffers()},
        parameters=lambda: layer.state_dict(use_hook=False),
    )

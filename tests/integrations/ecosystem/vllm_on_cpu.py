"""Runs the loaders of vLLM's official wheel, which is built for CUDA, on a CPU."""

import contextlib
import os
import tempfile
from unittest import mock

import xxhash

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)


def configure(model, **arguments):
    # These must see that there is no Triton, which the configuration then insists on.
    import vllm.model_executor.model_loader
    import vllm.model_executor.models.llama
    import vllm.model_executor.models.qwen3_moe  # noqa: F401
    from vllm.engine.arg_utils import EngineArgs

    engine = EngineArgs(str(model), enforce_eager=True, skip_tokenizer_init=True, **arguments)
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        return engine.create_engine_config()


def join_group(config, rank=0, rendezvous=None):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment

    size = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        address = rendezvous or f"file://{folder}/group"
        init_distributed_environment(size, rank, address, rank, "gloo")
        ensure_model_parallel_initialized(size, 1)


def build(config):
    """The model without its weights. Zeros make its padding, which nothing loads, comparable."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config)
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


@contextlib.contextmanager
def loader_for(config):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    with set_current_vllm_config(config):
        yield get_model_loader(config.load_config)


def hashes(model):
    import torch

    return {
        name: xxhash.xxh3_64_hexdigest(value.data.reshape(-1).view(torch.uint8).numpy())
        for name, value in model.named_parameters()
    }

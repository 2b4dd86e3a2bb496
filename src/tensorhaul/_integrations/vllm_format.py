"""The load format's name, and the error for a vLLM that it cannot serve. It imports no vLLM."""

from tensorhaul._common.text.errors import UnsupportedError

LOAD_FORMAT = "tensorhaul"


def incompatible_vllm(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"--load-format {LOAD_FORMAT} does not fit this version of vLLM ({reason}); "
        "use another load format"
    )

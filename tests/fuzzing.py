"""Seeds and targets for each parser. The only outcomes are a result or one of our errors.

With atheris installed, `python tests/fuzzing.py TARGET [libFuzzer's flags]` fuzzes one.
"""

import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["tensorhaul"]):
        import tensorhaul._formats.pdiparams
        import tensorhaul._formats.pdparams
        import tensorhaul._formats.torch

import tensorhaul
from tensorhaul._formats import paddle_program, shard_index
from tensorhaul._storage.buffer import BufferStore

DATA = Path(__file__).parent / "data"


def _loads(format):
    def target(data):
        with tensorhaul.open(data, "raw", format=format) as checkpoint:
            for name, info in checkpoint.info.items():
                if info.nbytes < 1 << 20:
                    assert checkpoint[name].data.nbytes == info.nbytes
        if format == "safetensors":
            tensorhaul.verify(data)

    return target


def _program(data):
    paddle_program.parameters(BufferStore(data, "m.json" if data[:1] == b"{" else "m.pdmodel"))


TARGETS = {
    "header": (_loads("safetensors"), "release-0.1/*.safetensors"),
    "index": (lambda data: shard_index.parse(BufferStore(data, "index")), "release-0.1/*/*.json"),
    "stream": (_loads("pdiparams"), "seeds/*.pdiparams"),
    "program": (_program, "seeds/program.*"),
    "pdparams": (_loads("pdparams"), "seeds/*.pdparams"),
    "torch": (_loads("torch"), "seeds/*.pt"),
}


def seeds(name):
    return [file.read_bytes() for file in sorted(DATA.glob(TARGETS[name][1]))]


def attempt(name, data):
    """Whether the parser took the data."""
    with warnings.catch_warnings(), contextlib.suppress(tensorhaul.Error):
        warnings.simplefilter("ignore")
        TARGETS[name][0](data)
        return True
    return False


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(sys.argv[1])):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], lambda data: attempt(sys.argv[1], data))
        atheris.Fuzz()

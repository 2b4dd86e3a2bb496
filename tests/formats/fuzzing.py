"""Seeds and targets for each parser. The only outcomes are a right result or one of our errors.

`make fuzz` runs this file, which drives one target with atheris.
"""

import contextlib
import json
import random
import re
import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["tensorhaul"]):
        import tensorhaul._formats.gguf.header
        import tensorhaul._formats.orbax.trees
        import tensorhaul._formats.paddle.distributed
        import tensorhaul._formats.paddle.pdiparams
        import tensorhaul._formats.paddle.pdparams
        import tensorhaul._formats.torch.archive
        import tensorhaul._formats.torch.deepspeed
        import tensorhaul._formats.torch.distributed
        import tensorhaul._formats.torch.rank_files
        import tensorhaul._quantization.schemes
        import tensorhaul._quantization.view

        tensorhaul.load_state, tensorhaul.verify  # noqa: B018

import numpy as np
import safetensors

import tensorhaul
from tensorhaul._common.values.block_types import BLOCK_TYPES
from tensorhaul._formats import shard_index
from tensorhaul._formats.paddle import paddle_program
from tensorhaul._kernels import cast, scaled
from tensorhaul._storage.buffer import BufferStore

import support

DATA = Path(__file__).parents[1] / "data"
# The differences that docs/switching.md lists, and ties, which the original does not know.
ONLY_WE_REFUSE = re.compile(
    r"duplicate name|limit of 64|tensorhaul\.ties|Expected `object`, got `array`\."
    r"|got `object` - at `\$\.dtype|\b0\b.*\)\) has a size that overflows"
)
ONLY_THEY_REFUSE = re.compile(r"number out of range|recursion limit")
VALUES = [None, True, -1, 0, 1, 2, 8, 2.0, 2**32, 2**61, 2**63 - 1, 2**63, 2**64, "", "U8", "F4"]


def _read(data, format):
    with tensorhaul.open(data, "raw", format=format) as checkpoint:
        infos = [info for info in checkpoint.info.values() if not info.unreadable]
        tensors = {info.name: checkpoint[info.name] for info in infos if info.nbytes < 1 << 20}
        checkpoint._catalog.structure()
        for name, tensor in tensors.items():
            info = checkpoint.info[name]
            assert (tensor.dtype, tensor.shape) == (info.dtype, info.shape)
    with contextlib.suppress(tensorhaul.UnsupportedError, FileNotFoundError):
        tensorhaul.load(data, "numpy", format=format, select=list(tensors) or None)
        tensorhaul.verify(data, format=format)
    return tensors


def _header(data):
    try:
        theirs = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        if ONLY_THEY_REFUSE.search(str(error)):
            _read(data, "safetensors")
            return
        theirs = None
    try:
        ours = _read(data, "safetensors")
    except tensorhaul.Error as error:
        assert theirs is None or ONLY_WE_REFUSE.search(str(error)), "only the original takes it"
        raise
    assert theirs is not None, "only we take it"
    assert set(ours) == set(theirs) or b"ties" in data
    for name, item in theirs.items():
        assert ours[name] == tensorhaul.RawTensor(item["dtype"], item["shape"], item["data"])


def _index(data):
    for shard in shard_index.parse(BufferStore(data, "index")).files.values():
        assert Path("/folder") in Path("/folder", shard).resolve().parents


def _program(data):
    paddle_program.parameters(BufferStore(data, "m.json" if data[:1] == b"{" else "m.pdmodel"))


def _ranks(seed, name, data):
    """The metadata is mutated, beside the data files of its seed."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(DATA / "seeds" / seed, folder, dirs_exist_ok=True)
        Path(folder, name).write_bytes(data)
        _read(folder, None)


def _of_a_folder(seed, name):
    """A target and its seed: one file of a trainer's folder."""

    def read(data):
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(FileNotFoundError):
            shutil.copytree(DATA / "seeds" / seed, folder, dirs_exist_ok=True)
            Path(folder, name).write_bytes(data)
            tensorhaul.load_state(folder, framework="raw")

    return read, f"seeds/{seed}/{name}"


def _state(data):
    arrays = {"w": np.ones(2), "3.5.a": np.int8(1)}
    header, start = support.header_of(file := tensorhaul.dumps(arrays))
    metadata = {"__metadata__": {"tensorhaul.state": data.decode(errors="replace")}}
    with contextlib.suppress(tensorhaul.NoMatchError):
        source = support.file_bytes(metadata | header, file[start:])
        tensorhaul.diff(source, source)
        tensorhaul.load_state(source, framework="numpy")


def _gguf(data):
    _read(data, "gguf")
    dict(tensorhaul.open(data, format="gguf").metadata)


def _schemes(data):
    """A config, and the dtypes and shapes of a layer's tensors."""
    try:
        config, layout = json.loads(data)
        tensors = {
            name: np.frombuffer(kind.encode(), np.uint8)
            if shape is None
            else np.full(shape, 64, support.NUMPY[kind])
            for name, (kind, shape) in layout.items()
            if sum(shape or ()) < 200 and len(shape or ()) < 5
        }
        file = tensorhaul.dumps(tensors)
    except Exception as error:
        raise tensorhaul.Error from error
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "model.safetensors").write_bytes(file)
        tensorhaul.load(folder, "raw", dequantize=True)


def _exact(size, data=b"", skew=0):
    """It ends where its allocation does, so that AddressSanitizer sees one byte too many."""
    buffer = np.empty(skew + max(0, size), np.uint8)[skew:]
    buffer[:] = np.resize(np.frombuffer(data, np.uint8), len(buffer))
    return buffer


def _decoders(data):
    """Their values are tested elsewhere; this looks for a size that is not checked."""
    kinds, number, rows, columns, group, lead, wrong, error = data[:8].ljust(8, b"\0")
    rows, columns, width = rows % 4, columns * (1 + rows // 32), [8, 4, 2, 2][kinds & 3]

    def buffers(*sizes):
        sizes = [size + (error - 128) * (n == wrong) for n, size in enumerate(sizes)]
        return [_exact(size, data[8:], kinds >> 2 & 3) for size in sizes]

    if kind := BLOCK_TYPES.get(number):
        blocks, out = buffers(columns * kind.nbytes, columns * kind.values * width)
        return cast.kernels.blocks(blocks, number, out, kinds & 3, kinds & 16)
    packing, factors = number % 4, 4 * rows * ((lead + columns - 1) // (group or 1) + 1)
    bits = scaled.Packing(packing).bits
    sizes = rows * -(-columns * bits // 8), 4 << bits, factors, factors * (number & 4 > 0)
    codes, *tables, out = buffers(*sizes, rows * columns * width)
    return cast.kernels.scaled(
        codes, packing, *tables, rows, group, lead, out, kinds & 3, kinds & 16
    )


def _kernels(data):
    """The first bytes choose the dtypes, the alignment, and sizes that may not fit."""
    with contextlib.suppress(ValueError):
        _decoders(data)
    kinds, skew, repeats, error = data[:4].ljust(4, b"\0")
    source, dtype = list(cast.KINDS)[kinds & 3], list(cast.KINDS)[kinds >> 2 & 3]
    count = len(data[4:]) * 8 // source.bits * (1 + repeats % 16)
    values = _exact(count * source.bits // 8, data[4:], skew % 8)
    size = max(0, count * dtype.bits // 8 + (error - 252 if error > 248 else 0))
    out, expected = _exact(size, skew=skew // 32), _exact(size)
    fits = source != dtype and size == count * dtype.bits // 8
    try:
        overflowed = cast.kernels.cast(values, kinds & 3, out, kinds >> 2 & 3, kinds & 16)
    except ValueError as refusal:
        assert not fits
        raise tensorhaul.Error from refusal
    assert fits and overflowed == cast.cast_with_numpy(values.copy(), source, expected, dtype)
    assert np.array_equal(out, expected)


TARGETS = {
    "header": (_header, "release-0.1/*.safetensors"),
    "index": (_index, "release-0.1/*/*.json"),
    "stream": (lambda data: _read(data, "pdiparams"), "seeds/*.pdiparams"),
    "program": (_program, "seeds/program.*"),
    "pdparams": (lambda data: _read(data, "pdparams"), "seeds/*.pdparams"),
    "torch": (lambda data: _read(data, "torch"), "seeds/*.pt"),
    "torch_ranks": (partial(_ranks, "torch-ranks", ".metadata"), "seeds/torch-ranks/.metadata"),
    "paddle_ranks": (partial(_ranks, "paddle-ranks", "0.metadata"), "seeds/*-ranks/0.metadata"),
    "zero3": _of_a_folder("zero3", "zero_pp_rank_0_mp_rank_00_model_states.pt"),
    "zero2": _of_a_folder("zero2", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    "rank_files": _of_a_folder("rank-files", "model_world_size_4_rank_0.pt"),
    "orbax": _of_a_folder("orbax", "_METADATA"),
    "state": (_state, "seeds/state.json"),
    "gguf": (_gguf, "seeds/*.gguf"),
    "schemes": (_schemes, "seeds/scheme-*.json"),
    "kernels": (_kernels, "seeds/*.cast"),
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


def _changed(value, rng):
    """Decoded JSON, with one part of it replaced, removed or repeated."""
    keys = list(
        value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    )
    if not keys or rng.random() < 0.1:
        other = rng.choice(VALUES)
        return rng.choice([other, other, other, [value], {str(value): other}, [0, other], {}])
    key, chance = rng.choice(keys), rng.random()
    if chance < 0.1:
        del value[key]
    elif chance < 0.2 and type(value) is list:
        value.append(rng.choice([value[key], *VALUES]))
    elif chance < 0.2:
        value[str(rng.choice(VALUES))] = value[key]
    else:
        value[key] = _changed(value[key], rng)
    return value


def mutate_json(text, rng):
    """Changes that keep the text valid, which blind ones seldom do. None if it is not JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.dumps(_changed(json.loads(text), rng), separators=(",", ":")).encode()


def mutate(name, data, rng, blindly):
    end = 8 + int.from_bytes(data[:8], "little")
    if name == "header" and end <= len(data) and rng.random() < 0.9:  # keep its length right
        header = mutate("json", data[8:end], rng, blindly)
        return len(header).to_bytes(8, "little") + header + data[end:]
    return (data[:1] in (b"{", b"[") and rng.random() < 0.5 and mutate_json(data, rng)) or blindly(
        data
    )


def _fuzz(name, folder, *flags):
    corpus = Path(folder, name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(name)):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-artifact_prefix={corpus}-", f"-dict={DATA / 'seeds/words.dict'}", *flags]

    def mutator(data, most, seed):
        return mutate(name, data, random.Random(seed), lambda d: atheris.Mutate(d, most))[:most]

    arguments = [sys.argv[0], str(corpus), *flags]
    atheris.Setup(arguments, lambda data: attempt(name, data), custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    _fuzz(*sys.argv[1:])

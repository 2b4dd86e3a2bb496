"""What `torch.save` writes, and pickles that must not be trusted."""

import io
import itertools
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch

import tensorhaul
from tensorhaul import FormatError, UnsupportedError
from tensorhaul._frameworks.torch.dtypes import NATIVE

import support
from support import assert_same, flip, floats, piped


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def saved(request, tmp_path):
    def save(state, name="m.pt", **options):
        torch.save(state, tmp_path / name, _use_new_zipfile_serialization=request.param, **options)
        return tmp_path / name

    return save


def views():
    base = torch.randn(300, 40, 7)
    z = torch.complex(base[0], base[1])
    state = {
        "base": base,
        "tie": base,
        "rows": base[5:9],
        "scalar": base[1, 2, 3],
        "none": base[:0],
    }
    state |= {"permuted": base.permute(2, 0, 1), "stepped": base[::3, 1::2], "z": z}
    state |= {
        "expanded": base[0, :, :1].expand(3, 40, 5),
        "windows": base.view(-1)[:50].unfold(0, 8, 2),
    }
    return state | {
        "conj": z.conj(),
        "neg": base[9]._neg_view(),
        "parameter": torch.nn.Parameter(base[7]),
    }


def logical(state):
    return {name: tensor.resolve_conj().resolve_neg() for name, tensor in state.items()}


@pytest.mark.parametrize("protocol", [2, 4])
def test_views_and_shared_storage(saved, io, protocol):
    path = saved(state := views(), pickle_protocol=protocol)
    loaded = tensorhaul.load(path, "torch", io=io)
    assert_same(loaded, logical(state))
    assert loaded["tie"] is loaded["base"]
    with tensorhaul.open(path, io=io) as checkpoint:
        options = {"dtype": "f16", "metadata": {"format": "pt"}}  # which says whose layout it is
        assert tensorhaul.dumps(checkpoint, **options) == tensorhaul.dumps(state, **options)
        for name in ("permuted", "stepped", "expanded"):
            for index in (np.s_[1:, ::-2], np.s_[[2, 0], 3], np.s_[..., 1]):
                assert np.array_equal(checkpoint.slice(name)[index], state[name].numpy()[index])
    part = tensorhaul.load(path, select="permuted", split=1, group=tensorhaul.Rank(1, 2))
    assert_same(part, {"permuted": state["permuted"][:, 150:]})


def test_every_dtype(saved):
    bits = torch.randint(0, 2, (2, 16), dtype=torch.uint8)
    state = {str(dtype): bits.clone().view(dtype) for dtype in NATIVE.values()}
    assert_same(tensorhaul.load(saved(state), "torch"), state)
    with pytest.raises(UnsupportedError, match=r"'z'.*complex128"):
        tensorhaul.load(saved({"z": torch.ones(1, dtype=torch.complex128)}))


@pytest.mark.parametrize("wrapper", ["state_dict", "model"])
def test_wrappers_nesting_and_plain_values(saved, wrapper):
    weights = torch.nn.Linear(2, 2).state_dict()
    rest = {"optimizer": {"state": {0: {"m": torch.ones(2)}}, "groups": [{"lr": 0.1}]}, "epoch": 3}
    rest |= {"array": floats(2, 3).T.astype(">f4"), "note": "text", "kind": torch.half}
    path = saved({wrapper: weights, **rest}, "m.ckpt")
    with pytest.warns(UserWarning, match="'epoch'.* not tensors"):
        loaded = tensorhaul.load(path)
    assert_same(loaded, {**weights, "optimizer.state.0.m": torch.ones(2), "array": floats(2, 3).T})
    values = {
        "optimizer.groups": '[{"lr": 0.1}]',
        "epoch": "3",
        "note": "text",
        "kind": "torch.float16",
    }
    assert tensorhaul.open(tensorhaul.dumps(tensorhaul.open(path))).metadata == values
    with pytest.raises(FormatError, match=r"both make 'a\.b'"):
        tensorhaul.load(saved({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}))


def test_listing_reads_no_data(saved):
    path = saved({str(i): torch.ones(1 << 20) for i in range(8)})
    tensorhaul.open(path).close()
    before = support.bytes_read()
    assert len(tensorhaul.open(path)) == 8
    assert support.bytes_read() - before < 100_000


def test_pipes_and_compressed_archives(tmp_path):
    torch.save(state := views() | {"array": floats(100, 100)}, plain := io.BytesIO())
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(tmp_path / "m.pt", "w", zipfile.ZIP_DEFLATED) as out,
    ):
        for name in source.namelist():
            out.writestr(name, source.read(name))
    expected = logical({k: torch.as_tensor(v) for k, v in state.items()})
    assert_same(tensorhaul.load(tmp_path / "m.pt"), expected)
    with piped(plain.getvalue()) as pipe:
        assert_same(tensorhaul.load(pipe, format="torch"), expected)


def test_cut_off_anywhere(saved):
    data = saved({"a": torch.ones(40)}).read_bytes()
    for size in range(0, len(data), 7):
        with pytest.raises(FormatError):
            tensorhaul.load(data[:size], format="torch")


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("format", ["torch", "pdparams"])
def test_nothing_is_run(tmp_path, format):
    marker = tmp_path / "ran"
    for value, named in (
        (Calls(open, str(marker), "w"), "open"),
        (Calls(eval, f"open({str(marker)!r}, 'w')", {}), "eval"),
        (torch.nn.ReLU(), "ReLU"),
    ):
        (torch.save if format == "torch" else pickle.dump)({"a": value}, file := io.BytesIO())
        with pytest.warns(UserWarning, match=f"ever run.*{named}"):
            tensorhaul.load(file.getvalue(), format=format)
    assert not marker.exists()


def test_a_safetensors_name_is_never_unpickled(path):
    torch.save({"a": torch.ones(1)}, path)
    for format in (None, "torch"):
        with pytest.raises(FormatError):
            tensorhaul.load(path, format=format)
    with pytest.raises(UnsupportedError, match="read, not written"):
        tensorhaul.save({}, path.with_suffix(".pt"))


@pytest.mark.parametrize(
    ("view", "phrase"),
    [
        ((1, (4,), (1,)), "reaches past"),
        ((0, (2, 2), (3, 1)), "reaches past"),
        ((0, (2,), (-1,)), "negative"),
        ((0, (1 << 40,), (0,)), "expands"),
        ((0, (2,), (1, 1)), "strides"),
    ],
)
@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_views_are_checked_against_their_data(saved, view, phrase):
    tensor = Calls(torch._utils._rebuild_tensor_v2, torch.ones(4).storage(), *view, False, {})
    with pytest.raises(FormatError, match=phrase):
        tensorhaul.load(saved({"a": tensor}))


@pytest.mark.heavy
def test_nesting_and_expansion_are_limited():
    cycle, doubling = [], [np.ones(1)]
    cycle.append(cycle)
    for _ in range(40):
        doubling = [doubling, doubling]
    deep_key = b"\x80\x02}" + b")" + b"\x85" * 500_000 + b"Ns."
    for data, phrase in (
        (pickle.dumps(cycle, 4), "nested"),
        (pickle.dumps(doubling, 4), "expands"),
        (deep_key, "key"),
    ):
        with pytest.raises(FormatError, match=phrase):
            tensorhaul.open(data, format="pdparams")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_sharded_transformers_model_converts(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=99, n_embd=16, n_layer=2, n_head=2, n_positions=16)
    model, old, new = (
        transformers.GPT2LMHeadModel(config).eval(),
        tmp_path / "old",
        tmp_path / "new",
    )
    state, files = model.state_dict(), {}
    old.mkdir()
    for number in (1, 2):
        shard = {k: v for k, v in state.items() if (".h." in k) == (number == 2)}
        torch.save(shard, old / (name := f"pytorch_model-0000{number}-of-00002.bin"))
        files |= dict.fromkeys(shard, name)
    (old / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (old / "training_args.bin").write_text("not weights")
    config.save_pretrained(new)
    tensorhaul.save(tensorhaul.open(old), new, dedupe=True, metadata={"format": "pt"})
    assert "lm_head.weight" not in support.header_of((new / "model.safetensors").read_bytes())[0]
    tokens = torch.arange(9)[None]
    assert torch.equal(
        transformers.GPT2LMHeadModel.from_pretrained(new)(tokens).logits, model(tokens).logits
    )


def test_verify_uses_the_archives_checksums(tmp_path):
    torch.save(
        {"model": {"step": torch.ones(9), "b": torch.ones(2)}, "step": 5}, path := tmp_path / "m.pt"
    )
    assert tensorhaul.verify(path).checksummed == 2
    flip(path, tensorhaul.open(path).info["step"].offset)
    assert tensorhaul.verify(path).damaged == ["step"]


def test_many_views_share_one_limit(saved):
    with pytest.raises(FormatError, match="expands"):
        tensorhaul.open(saved({str(i): torch.ones(1).expand(32 << 20) for i in range(9)}))


def test_verify_decodes_what_is_compressed(tmp_path):
    torch.save({"a": torch.arange(1000.0), "b": torch.ones(3)}, plain := io.BytesIO())
    path = tmp_path / "m.pt"
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
        for name in source.namelist():
            out.writestr(name, source.read(name))
    assert tensorhaul.verify(path)
    data = bytearray(path.read_bytes())
    data[data.index(b"data/0") + 500] ^= 1
    path.write_bytes(data)
    assert tensorhaul.verify(path).damaged == ["a"]


@pytest.mark.parametrize("zipped", list(itertools.product([True, False], repeat=2)))
def test_archives_end_to_end_are_refused(tmp_path, zipped):
    with open(tmp_path / "m.pt", "wb") as file:
        for number, is_zip in enumerate(zipped):
            torch.save({str(number): torch.ones(4)}, file, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(FormatError, match="several archives"):
        tensorhaul.load(tmp_path / "m.pt")


@pytest.mark.parametrize("name", ["m.pt", "m.pdparams", "m.pdiparams"])
def test_files_that_their_writers_overwrite_in_place_are_read(tmp_path, name):
    path, tensors = tmp_path / name, {"0": torch.ones(1 << 20)}
    (torch.save if name == "m.pt" else tensorhaul.save)(tensors, path)
    for loaded in (tensorhaul.load(path, "raw"), dict(tensorhaul.open(path, "raw"))):
        assert not support.is_mapped(loaded["0"], path)
    assert support.is_mapped(tensorhaul.load(path, "raw", io="map")["0"], path)

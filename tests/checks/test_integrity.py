"""`verify=` on every call that reads, and `verify` of a whole folder."""

import hashlib
import io
import json
import os
import tempfile

import numpy as np
import pytest
import torch

import tensorhaul
from tensorhaul import FormatError

from support import assert_same, bytes_read, direct, flip, floats, piped
from support.shell import run

TENSORS = {"a": floats(3), "w": floats(1800, 2048), "z": floats(5, 7)}


def filled(source, **options):
    target = {name: np.zeros_like(array) for name, array in TENSORS.items()}
    call = options.pop("call", lambda into, source, **o: tensorhaul.load_into(into, source, **o))
    try:
        call(target, source, **options)
    except FormatError:
        assert not any(array.any() for array in target.values())
        raise


def restored(source, **options):
    filled(
        source, call=lambda into, source, **o: tensorhaul.load_state(source, into, **o), **options
    )


def converted(source, **options):
    target = source.with_name("out.safetensors")
    try:
        result = tensorhaul.convert(source, target, **options)
        return result and result.result()
    except FormatError:
        assert not target.exists()
        raise
    finally:
        target.unlink(missing_ok=True)


CALLS = {
    "load": tensorhaul.load,
    "load, read": lambda s, **o: tensorhaul.load(s, io="read", **o),
    "load, direct and cast": lambda s, **o: tensorhaul.load(s, io="direct", dtype="f16", **o),
    "load, a part": lambda s, **o: tensorhaul.load(s, split=0, group=tensorhaul.Rank(0, 2), **o),
    "load, renamed": lambda s, **o: tensorhaul.load(s, rename={"w": "v"}, **o),
    "load, bytes": lambda s, **o: tensorhaul.load(s.read_bytes(), **o),
    "load, open": lambda s, **o: tensorhaul.load(tensorhaul.open(s, dtype="f16"), **o),
    "load, lazy": lambda s, **o: tensorhaul.load({"t": tensorhaul.open(s).lazy()["w"].T * 2}, **o),
    "stream": lambda s, **o: list(tensorhaul.stream(s, **o)),
    "load_into": filled,
    "load_state": restored,
    "convert": converted,
    "convert, transposed": lambda s, **o: converted(s, transpose="w", dtype="f16", **o),
    "convert, background": lambda s, **o: converted(s, background=True, **o),
    "merge": lambda s, **o: tensorhaul.merge([TENSORS, s], io.BytesIO(), **o),
}


@pytest.fixture
def summed(path):
    tensorhaul.save(TENSORS, path, checksums=True)
    return path


def damage(path, name="w"):
    info = tensorhaul.open(path).info[name]
    flip(path, info.offset + info.nbytes - 4)


@pytest.mark.parametrize("is_cold", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_finds_a_flipped_bit(summed, call, is_cold):
    evict = direct.evict if is_cold else lambda path: None
    evict(summed)
    call(summed, verify=True)
    damage(summed)
    evict(summed)
    with pytest.raises(FormatError, match=r"'w' does not match its checksum.*verify=False"):
        call(summed, verify=True)
    call(summed, verify=False)


def test_a_pipe_and_a_bucket(summed, bucket):
    damage(summed)
    bucket.put("m.safetensors", summed.read_bytes())
    with piped(summed.read_bytes()) as pipe:
        for source in (pipe, bucket.root + "m.safetensors"):
            with pytest.raises(FormatError, match="'w' does not match"):
                tensorhaul.load(source, verify=True)


@pytest.mark.parametrize(
    "name", ["stream", "convert", "convert, transposed", "load, direct and cast"]
)
def test_cold_data_is_checked_as_it_is_read(summed, name):
    for _ in range(2):  # the first call imports
        direct.evict(summed)
        before = bytes_read()
        CALLS[name](summed, verify=True)
    assert bytes_read() - before < 1.2 * summed.stat().st_size


def test_damage_to_what_is_not_asked_for_does_no_harm(summed):
    damage(summed, "z")
    assert list(tensorhaul.load(summed, exclude="z", verify=True, io="read")) == ["a", "w"]
    converted(summed, exclude="z")


def test_damaged_data_never_gets_new_checksums(summed, tmp_path):
    damage(summed)
    with pytest.raises(FormatError):
        converted(summed, checksums=True, verify=False)
    checkpoint = tensorhaul.open(summed)
    for tensors in (checkpoint, iter(checkpoint.lazy().items())):
        with pytest.raises(FormatError):
            tensorhaul.save(tensors, tmp_path / "out", checksums=True)
    assert "--no-verify" in run("convert", summed, tmp_path / "out", status=2)
    run("convert", summed, tmp_path / "out", "--no-verify")


def test_checksums_cover_plain_values_and_survive_new_metadata(path):
    tensorhaul.save_state({"w": np.ones(4), "step": 123456}, path, checksums=True)
    tensorhaul.update_metadata(path, {"note": "new"})
    assert tensorhaul.verify(path)
    path.write_bytes(path.read_bytes().replace(b"123456", b"123457"))
    assert "tensorhaul.state does not match" in tensorhaul.verify(path).problems[0]
    with pytest.raises(FormatError, match=r"tensorhaul\.state does not match"):
        tensorhaul.load_state(path)


@pytest.mark.parametrize("background", [False, True])
def test_checksums_in_a_bucket_need_no_local_copy(summed, bucket, monkeypatch, background):
    monkeypatch.setattr(tempfile, "gettempdir", None)
    target = bucket.root + "m.safetensors"
    tensorhaul.save(TENSORS, target, checksums=True, background=background)
    assert_same(tensorhaul.load(target, verify=True), TENSORS)
    assert bucket.get("m.safetensors") == summed.read_bytes()


@pytest.fixture
def trained(tmp_path):
    tensorhaul.save({"a": floats(90), "b": floats(90)}, tmp_path, max_shard_size=400)
    torch.save({"state": {0: {"exp_avg": torch.ones(4096)}}}, tmp_path / "optimizer.pt")
    tensorhaul.save({"c": floats(3)}, f"{tmp_path}/ema/", checksums=True)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "rows.json").write_text('{"a": 1}\n{"a": 2}\n')
    (tmp_path / "openvino_model.bin").write_bytes(b"not a pickle")
    return tmp_path


def test_a_folder_says_what_was_checked_and_what_was_not(trained):
    report = tensorhaul.verify(trained)
    assert report and (report.tensors, report.checksummed) == (4, 2)
    assert all(word in str(report.checked) for word in ("optimizer.pt", "ema", "config.json"))
    assert len(report.unchecked) == 2 and "openvino_model.bin" in report.unchecked[1]
    assert "Not checked" in run("verify", trained)


@pytest.mark.parametrize(
    "name",
    ["optimizer.pt", "config.json", "ema/model.safetensors", "model-00002-of-00002.safetensors"],
)
def test_any_file_that_is_cut_off_is_found_once(trained, name):
    os.truncate(trained / name, (trained / name).stat().st_size // 2)
    (problem,) = tensorhaul.verify(trained).problems
    assert name in problem


def test_a_quantised_weight_without_its_scale(tmp_path):
    weight = torch.ones(4, 4).to(torch.float8_e4m3fn)
    parts = {"a.weight": weight, "a.weight_scale_inv": torch.ones(1, 1), "b.weight": weight.clone()}
    tensorhaul.save(parts, tmp_path)
    settings = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    assert tensorhaul.verify(tmp_path).damaged == ["b.weight"]
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "new"}}')
    report = tensorhaul.verify(tmp_path)
    assert report and "its quantisation" in str(report.unchecked)


@pytest.mark.parametrize("kind", ["cache", "local dir"])
@pytest.mark.parametrize("damaged", ["model.safetensors", "config.json"])
def test_a_download_is_compared_with_the_hubs_hashes(tmp_path, kind, damaged):
    files = {"model.safetensors": tensorhaul.dumps({"w": floats(9)}), "config.json": b'{"a": 10}'}
    hashes = {
        "model.safetensors": hashlib.sha256(files["model.safetensors"]).hexdigest(),
        "config.json": hashlib.sha1(b"blob 9\0" + files["config.json"]).hexdigest(),
    }
    folder = tmp_path / "snapshots" / "0"
    notes = folder / ".cache/huggingface/download" if kind == "local dir" else tmp_path / "blobs"
    for each in (notes, folder):
        each.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        if kind == "cache":
            (folder / name).symlink_to(f"../../blobs/{hashes[name]}")
        else:
            (notes / f"{name}.metadata").write_text(f"{'1' * 40}\n{hashes[name]}\n4e9\n")
        (folder / name).write_bytes(data)
    report = tensorhaul.verify(folder)
    assert report and not report.unchecked
    flip(folder / damaged, -2)
    (problem,) = tensorhaul.verify(folder).problems
    assert f"{damaged}: it does not match the hash" in problem
    assert bool(tensorhaul.verify(folder / "model.safetensors")) == (damaged == "config.json")
    if kind == "local dir":
        os.utime(folder / damaged, (5e9, 5e9))
        assert "changed after its download" in str(tensorhaul.verify(folder).unchecked)

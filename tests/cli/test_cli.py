"""The command line, and `diff`."""

import os
import signal
import subprocess

import click
import numpy as np
import pytest
import torch

import tensorhaul

import support
from support import assert_same, flip, floats, sample
from support.shell import COMMAND, in_terminal, run

ARRAYS = {f"h.{i}.{part}": floats(8, 4, seed=i) for i in range(12) for part in ("up", "down")}
ARRAYS |= {"wte": floats(50, 4), "step": np.array(7)}


@pytest.fixture
def saved(path):
    tensorhaul.save(ARRAYS, path, metadata={"k": "v"}, checksums=True)
    return path


def test_inspect(saved):
    lines = [" ".join(line.split()) for line in run("inspect", saved).splitlines()]
    assert lines[0] == "26 tensors, 969 parameters, 3.9 kB in 1 file" and "k: v" in lines
    assert any(line.startswith("h.[0-11] x12 768 3.1 kB █") for line in lines)
    assert sum("up F32 [8, 4] 384" in line for line in lines) == 1
    report = run("inspect", saved, "--select", "w*", "--json")
    assert report["dtypes"] == {"F32": {"tensors": 1, "parameters": 200, "bytes": 800}}


def test_stats(path):
    large = floats(3, 1_100_000)
    tensors = {
        "x": np.array([1, 3, 9, np.nan, -np.inf], "bfloat16"),
        "large": large,
        "none": floats(0),
    }
    tensorhaul.save(tensors | {d.value: sample(d, (8,)) for d in tensorhaul.DType}, path)
    x, big, none, *_ = run("inspect", path, "--stats", "--json")["tensors"]
    assert [x[key] for key in ("min", "max", "mean", "nan", "inf")] == [1, 9, 13 / 3, 1, 1]
    assert x["histogram"] == [1, 0, 1, 0, 0, 0, 0, 1] and none["mean"] is None
    assert big["histogram"] == np.histogram(large.astype("f8"), 8)[0].tolist()
    assert "█ █    █" in run("inspect", path, "--stats")


def test_one_flipped_bit(saved, tmp_path):
    run("convert", saved, copy := tmp_path / "copy", "--max-shard-size", "1KB")
    assert "OK" in run("verify", saved) and "EQUAL" in run("diff", saved, copy)
    flip(saved, tensorhaul.open(saved).info["h.3.up"].offset)
    assert "'h.3.up' does not match" in run("verify", saved, status=1)
    assert run("verify", saved, "--json", status=1)["damaged"] == ["h.3.up"]
    assert "h.3.up: 1 of 32 values differ" in run("diff", saved, copy, status=1)
    assert run("diff", saved, copy, "--atol", "1e-5", "--json")["equal"]


def test_diff():
    a = {"gone": floats(1), "shape": floats(2), "zero": np.zeros(1), "nan": np.array([np.nan])}
    a |= {"cast": floats(9), "int": np.array([2**60 + 1]), "packed": sample("F4", (4,))}
    b = a | {
        "shape": floats(1, 2),
        "zero": -np.zeros(1),
        "cast": floats(9).astype("f2"),
        "int": a["int"] - 1,
    }
    b["new"] = b.pop("gone")
    files = tensorhaul.dumps(a, metadata={"k": "1"}), tensorhaul.dumps(b)
    report = tensorhaul.diff(*files)
    assert (report.only_in_a, report.only_in_b, report.metadata) == (
        ["gone"],
        ["new"],
        {"k": ("1", None)},
    )
    assert list(report.changed) == ["shape", "cast", "int", "zero"] and not report
    assert list(tensorhaul.diff(*files, atol=0.01, ignore_dtype=True).changed) == ["shape", "int"]
    assert tensorhaul.diff(*files, select=["nan", "packed"])


def test_convert(tmp_path):
    weight = torch.randn(20, 20)
    torch.save(
        {"model.a": weight, "model.tie": weight, "model.t": weight.T, "skip": weight + 1},
        source := tmp_path / "m.bin",
    )
    options = [
        "--dtype",
        "bf16",
        "--max-shard-size",
        "900",
        "--select",
        "model.*",
        "--rename",
        r"^model\.=",
    ]
    arguments = ["convert", source, out := tmp_path / "out", *options, "--dedupe", "--checksums"]
    assert "Wrote 3 tensors" in run(*arguments)
    assert "--force" in run(*arguments, status=2)
    run(*arguments, "--force")
    half = weight.bfloat16()
    assert_same(loaded := tensorhaul.load(out), {"a": half, "tie": half, "t": half.T})
    assert loaded["a"] is loaded["tie"] and len(os.listdir(out)) == 3
    assert run("meta", out, "format") == "pt\n"
    run("convert", out, tmp_path / "m.pdparams")
    run("diff", out, tmp_path / "m.pdparams")


def test_meta(saved):
    assert run("meta", saved, "--set", "a=b=c", "--delete", "k", "--json") == {"a": "b=c"}
    assert run("meta", saved) == "a: b=c\n" and tensorhaul.verify(saved).checksummed == 26


def test_bench(saved):
    report = run("bench", saved, "--repeats", "1", "--json")
    assert list(report["seconds"]) == ["auto", "map", "read", "direct"]
    assert set(report["best"]) == {"warm", "cold"}
    assert "kernels are active" in run("bench", saved, "--repeats", "1", "--dtype", "f16")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("inspect missing", "missing: No such file"),
        ("verify missing", "No such file"),
        ("inspect page", "HTML page"),
        ("inspect FILE --select no", "matches no tensor"),
        ("diff FILE page", "HTML page"),
        ("convert FILE out --dtype int8", "cannot cast"),
        ("convert FILE out --rename (=x", "not a valid rule"),
        ("convert FILE out --rename up=down", "duplicate"),
        ("convert FILE out --rename absent=x", "changes no name"),
        ("convert FILE out.pt", "read, not written"),
        ("meta FILE absent", "no metadata key"),
        ("meta FILE --set x", "KEY=VALUE"),
        ("bench FILE --device cuda:99", "not available"),
        ("inspect", "Missing argument"),
    ],
)
def test_bad_input_gets_one_clear_line(saved, monkeypatch, arguments, phrase):
    monkeypatch.chdir(saved.parent)
    (saved.parent / "page").write_text("<html>" * 9)
    assert phrase in run(*arguments.replace("FILE", saved.name).split(), status=2)
    assert sorted(os.listdir()) == [saved.name, "page"]


def test_text_from_a_file_stays_text(path, tmp_path):
    evil = "[red]x\x1b]0;title\x07\n\u202e"
    tensorhaul.save({evil: np.array([np.nan]), "long" * 40: floats(1)}, path, metadata={evil: evil})
    tensorhaul.save({}, none := tmp_path / "none")
    for arguments in (
        ["inspect"],
        ["inspect", "--stats"],
        ["meta"],
        ["verify", "--finite"],
        ["diff", none],
    ):
        shown = in_terminal(*arguments, path, columns=100)
        assert "[red]x\\x1b]0;title\\x07\\n\\u202e" in shown and "\x07" not in shown
    narrow = in_terminal("inspect", path, columns=80).replace("\x1b[1m", "").replace("\x1b[0m", "")
    assert max(map(len, narrow.splitlines())) <= 80


def test_a_bar_only_on_a_terminal(saved, tmp_path):
    assert "Saving" in in_terminal("convert", saved, tmp_path / "a", columns=80)
    done = subprocess.run(
        [*COMMAND, "convert", "-", "-"], input=saved.read_bytes(), capture_output=True
    )
    assert (done.stdout, done.stderr) == (tensorhaul.dumps(ARRAYS, metadata={"k": "v"}), b"")


def test_a_closed_pipe_and_ctrl_c_are_quiet(path, tmp_path):
    tensorhaul.save({f"t{i}": floats(1) for i in range(5000)}, path)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "inspect", path], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    code = f"""
        import signal
        from tensorhaul._cli import main
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.fsync = os.link = lambda *a, **k: os.kill(os.getpid(), {signal.SIGINT})
        main()
    """
    arguments = ["convert", path, tmp_path / "out", "--max-shard-size", "10KB"]
    assert support.run_python(code, *arguments, returncode=130) == ""
    assert not list(tmp_path.glob("out/*")) and not list(tmp_path.glob("out/.*"))


def test_it_needs_no_framework(saved):
    code = """
        import atexit
        from tensorhaul._cli import main
        atexit.register(lambda: print(set(sys.modules) & {"torch", "paddle", "jax", "obstore"}))
        main()
    """
    assert support.run_python(code, "inspect", saved, "--stats").endswith("set()")


def test_diff_is_exact_for_booleans_and_large_integers():
    one, three = (tensorhaul.RawTensor("BOOL", [1], data) for data in (b"\1", b"\3"))
    for a, b in ((one, three), (np.array([2**53 + 1]), np.array([2.0**53]))):
        assert not tensorhaul.diff(
            tensorhaul.dumps({"x": a}), tensorhaul.dumps({"x": b}), ignore_dtype=True
        )


def test_a_named_format_reaches_an_edit(saved):
    renamed = saved.rename(saved.with_suffix(".bin"))
    assert run("meta", renamed, "--format", "safetensors", "--set", "k=w", "--json") == {"k": "w"}


def test_a_path_may_hold_the_mark_of_decoded_parts(tmp_path):
    (folder := tmp_path / "run#1").mkdir()
    torch.save({"a": torch.ones(2), "b": floats(2)}, source := folder / "m.pt")
    assert run("inspect", source, "--json")["files"] == [str(source)]
    run("convert", source, folder / "m.safetensors")
    assert run("meta", folder / "m.safetensors", "--json") == {"format": "pt"}


@pytest.mark.parametrize("name", ["max_shard_size", "overwrite=True", 'format="torch"'])
def test_errors_keep_file_names_and_spell_advice_as_flags(tmp_path, name):
    (path := tmp_path / name).write_bytes(b"PK\3\4" * 9)
    done = subprocess.run([*COMMAND, "inspect", path], capture_output=True, text=True)
    assert str(path) in done.stderr and "pass --format torch." in done.stderr


def test_inspect_imports_only_what_it_needs(saved):
    code = """
        import atexit
        from tensorhaul._cli import main
        unused = ("rich", "tensorhaul._write.", "tensorhaul._gpu.", "tensorhaul._distributed.")
        atexit.register(lambda: print([name for name in sys.modules if name.startswith(unused)]))
        main()
    """
    assert support.run_python(code, "inspect", saved).endswith("[]")


def test_reports_fit_a_screen(path, tmp_path):
    stem = "model.diffusion_model.input_blocks.{}.transformer_blocks.attn1.to_out.weight"
    tensors = {stem.format(n): floats(1000, 100 + n) for n in range(100, 112)}
    tensorhaul.save(tensors, path, metadata={f"key{n}": "value" * 900 for n in range(90)})
    changed = {name: tensor * 2 for name, tensor in tensors.items() if ".105." not in name}
    tensorhaul.save(changed, other := tmp_path / "other", metadata=tensorhaul.open(path).metadata)
    screens = [
        click.unstyle(in_terminal(*arguments, columns=80))
        for arguments in (["inspect", path], ["inspect", path, "--stats"], ["diff", path, other])
    ]
    assert max(len(line) for screen in screens for line in screen.splitlines()) <= 80
    assert "(4,500 characters)" in screens[0] and "and 78 more" in screens[0]
    assert all(name in screens[1] for name in tensors)
    words = " ".join(screens[2].split())
    assert "input_blocks.[100-104,106-111].transformer_blocks" in words.replace(" ", "")
    assert "x11: 2261000 of 2261000 values differ" in words
    assert run("diff", path, other, "--all", status=1).count("values differ") == 11

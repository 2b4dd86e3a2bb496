"""Compares a library's save and load under `install()` with the same on stock safetensors."""

import contextlib
import sys
from pathlib import Path

import tensorhaul

DROP_IN = str(Path(tensorhaul.__file__).with_name("safetensors"))


@contextlib.contextmanager
def through_the_drop_in():
    called = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(DROP_IN):
            called.add(frame.f_code.co_name)

    tensorhaul.install()
    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(None)
        tensorhaul.uninstall()


def contents(folder):
    """Metadata and tensors. Not the files' bytes, as stock orders its metadata at random."""
    import safetensors

    found = {}
    for file in folder.glob("*.safetensors"):
        with safetensors.safe_open(file, "np") as opened:
            found[file.name] = opened.metadata(), dict(safetensors.deserialize(file.read_bytes()))
    return found


def check(folder, save, load):
    """`save(folder)` writes a model, and `load(folder)` gives its state in a comparable form."""
    save(folder / "stock")
    expected = load(folder / "stock")
    with through_the_drop_in() as called:
        save(folder / "ours")
    assert called & {"save_file", "serialize_file"}
    assert contents(folder / "ours") == contents(folder / "stock") != {}
    with through_the_drop_in() as called:
        loaded = load(folder / "ours")
    assert called & {"load_file", "get_tensor", "get_slice"}
    assert loaded == expected != {}

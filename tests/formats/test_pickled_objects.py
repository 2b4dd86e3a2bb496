"""Weights beside, and inside, objects that are never built."""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import json
import pathlib
import pickle
import tarfile
import zipfile

import ml_dtypes
import numpy as np
import omegaconf
import pytest
import torch
from torch import nn

import tensorhaul
from tensorhaul import FormatError, UnsupportedError

from support import assert_same, floats, piped, run_python

WEIGHTS = {"w": torch.arange(6.0).view(2, 3)}
PROTOCOLS = pytest.mark.parametrize("protocol", range(1, 6))


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def saved(request, tmp_path):
    def save(state, protocol=2):
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": request.param}
        torch.save(state, tmp_path / "m.pt", **options)
        return tmp_path / "m.pt"

    return save


def load_with_one_warning(source, phrase, **options):
    with pytest.warns(UserWarning, match=phrase) as caught:
        tensors = tensorhaul.load(source, **options)
    assert len(caught) == 1
    return tensors


class Mode(enum.Enum):
    FAST = 1


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Keywords:
    def __new__(cls, *, size=0):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"size": 1}


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: object


class Attributes(dict):
    pass


class Listing(list):
    pass


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


Point = collections.namedtuple("Point", "x y")


@PROTOCOLS
def test_weights_beside_anything(saved, protocol):
    looped = Holder()
    looped.children = [Holder(parent=looped)]
    keys = (Mode.FAST, pathlib.Path("a"), b"k", 1 << 80, np.int64(3), torch.half, (1, (2,)), Holder)
    others = {
        "milestones": collections.Counter([3, 5]),
        "args": argparse.Namespace(rate=0.1, mode=Mode.FAST),
        "config": omegaconf.OmegaConf.create({"a": {"b": [1, "${a}"]}}),
        "keyed": dict.fromkeys((*keys, frozenset([1])), 1),
        "containers": [
            collections.deque([1]),
            Listing([1]),
            Attributes(a=1),
            range(3),
            {Mode.FAST},
        ],
        "calls": [functools.partial(max, 1), Calls(getattr, Holder, "x"), Keywords(), looped],
        "arrays": [np.array(["a"]), np.array([None]), np.zeros(1, "i4,f4"), np.str_("a")],
        "numbers": [1 << 5000, -(1 << 40), True, 1j, b"", bytearray(b"a"), np.random.default_rng()],
    }
    path = saved({"state_dict": WEIGHTS, **others}, protocol)
    assert_same(load_with_one_warning(path, "Counter.*Namespace", select="w"), WEIGHTS)
    with pytest.warns(UserWarning):
        checkpoint = tensorhaul.open(path)
    assert checkpoint.metadata["args"] == "<argparse.Namespace>"
    assert {"keyed.3", "keyed.torch.float16", f"keyed.{1 << 80}"} < set(checkpoint.metadata)
    assert tensorhaul.verify(path)


@PROTOCOLS
def test_tensors_inside_objects_are_found(saved, protocol):
    a, b, c, d, e, f = (torch.full((2,), float(i)) for i in range(6))
    holder = Holder(a=a, inner=Holder(items=[1, b]), rate=0.5)
    holder.inner.parent = holder
    state = {"h": holder, "d": Attributes(c=c), "l": Listing([d]), "p": Point(0, e)}
    state["default"] = collections.defaultdict(list, {f: {"m": f + 1}})
    expected = {"h.a": a, "h.inner.items.1": b, "d.c": c, "l.0": d, "p.1": e, "default.0.m": f + 1}
    if protocol > 1:
        state["s"], expected["s.weight"] = Slotted(a), a
    loaded = load_with_one_warning(saved(state, protocol), "Holder.*'default.<key>'.* left out")
    assert_same(loaded, expected)


class Tagged(torch.Tensor):
    pass


class Quantised(nn.Parameter):
    pass


@PROTOCOLS
def test_subclasses_and_other_devices(saved, protocol):
    tagged, narrow = (
        torch.ones(2).as_subclass(Tagged),
        torch.tensor([1.5, -3], dtype=torch.bfloat16),
    )
    tagged.scale = torch.zeros(1)
    device = "xla:0", False
    from_numpy = torch._utils._rebuild_device_tensor_from_numpy
    state = {
        "tagged": tagged,
        "parameter": Quantised(torch.ones(3)),
        "xla": Calls(from_numpy, floats(2, 3).T, torch.float32, *device),
        "xla16": Calls(from_numpy, narrow.float().numpy(), torch.bfloat16, *device),
        "new": Calls(
            torch._utils._rebuild_device_tensor_from_cpu_tensor, narrow, narrow.dtype, *device
        ),
        "small": np.ones(2, ml_dtypes.bfloat16),
    }
    expected = {"tagged": torch.ones(2), "parameter": torch.ones(3), "xla": floats(2, 3).T}
    expected |= {"xla16": narrow, "new": narrow, "small": state["small"]}
    assert_same(load_with_one_warning(saved(state, protocol), "'tagged.scale'"), expected)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.body = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.ReLU())
        self.memory = nn.GRU(3, 3)
        self.again = self.body[0]
        self.register_buffer("passing", torch.ones(1), persistent=False)
        self.stride = torch.ones(2)

    def forward(self, x):
        return self.memory(self.again(self.body(x)))[0] * self.scale + self.passing


@PROTOCOLS
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_a_whole_module_has_the_names_of_its_state_dict(saved, protocol):
    net, ema = Net(), nn.Linear(1, 1)
    loaded = load_with_one_warning(saved(net, protocol), "at '(stride|passing)', '\\w+' are in no")
    assert_same(loaded, net.state_dict())
    path = saved({"epoch": 1, "model": net.half(), "ema": ema}, protocol)
    assert_same(
        load_with_one_warning(path, "Net"), net.state_dict() | ema.state_dict(prefix="ema.")
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript(tmp_path):
    path, x = tmp_path / "m.pt", torch.ones(2, 3)
    plain = torch.jit.trace(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), x)
    plain.save(path)
    assert_same(tensorhaul.load(path), plain.state_dict())
    torch.jit.script(Net()).save(path)
    assert_same(load_with_one_warning(path, "'stride'"), torch.jit.load(path).state_dict())
    torch.jit.freeze(plain).save(path)
    assert load_with_one_warning(path, "TorchScript's constants") == {}


ODD = {
    "complex128": lambda: torch.ones(2, dtype=torch.complex128),
    "complex32": lambda: torch.ones(2, dtype=torch.complex32),
    "qint8": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "sparse": lambda: torch.ones(2).to_sparse(),
    "meta": lambda: torch.ones(2, device="meta"),
    "float128": lambda: np.ones(2, np.longdouble),
}


@pytest.mark.parametrize("kind", ODD)
@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:TypedStorage", "ignore:torch.quantize")
def test_an_odd_tensor_fails_only_when_it_is_asked_for(saved, kind, tmp_path):
    path = saved({"odd": ODD[kind](), **WEIGHTS})
    assert_same(tensorhaul.load(path, select="w"), WEIGHTS)
    assert tensorhaul.load_into({"w": torch.ones(2, 3)}, path, strict=False).unexpected == ["odd"]
    checkpoint = tensorhaul.open(path)
    info = checkpoint.info["odd"]
    assert kind in info.unreadable and info.shape == (2,) and not checkpoint.info["w"].unreadable
    for ask in (
        lambda: tensorhaul.load(path),
        lambda: checkpoint["odd"],
        lambda: checkpoint.slice("odd")[:0],
        lambda: tensorhaul.save(checkpoint, tmp_path / "out.safetensors"),
        lambda: tensorhaul.diff(path, path),
        lambda: tensorhaul.load_into({"odd": torch.ones(2)}, path, strict=False),
    ):
        with pytest.raises(UnsupportedError, match=f"m.pt: tensor 'odd'.*{kind}"):
            ask()
    with pytest.warns(RuntimeWarning, match="'odd' cannot be read"):
        assert tensorhaul.verify(path)


def test_inspect_lists_what_cannot_be_read(saved):
    path = saved({"odd": ODD["complex128"](), **WEIGHTS})
    code = "from tensorhaul._cli import main; main()"
    assert "odd: it has the dtype 'complex128'" in run_python(code, "inspect", path, "--stats")
    report = json.loads(run_python(code, "inspect", path, "--json"))
    assert list(report["unreadable"]) == ["odd"] and report["tensors"][0]["dtype"] == "complex128"


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_plain_pickles(protocol):
    arrays = {"c": floats(2, 3), "f": floats(2, 3).T, "k": floats(2, 3, 4).transpose(1, 2, 0)}
    assert_same(tensorhaul.load(pickle.dumps(arrays, protocol)), arrays)
    assert_same(tensorhaul.load(pickle.dumps(WEIGHTS, protocol)), WEIGHTS)
    with pytest.raises(UnsupportedError, match=r'uint16.*format="pdparams"'):
        tensorhaul.load(pickle.dumps({"u": np.ones(1, "u2")}, protocol))


@pytest.mark.parametrize("name", ["m.pth.tar", "m.th", "m.pdema", "m.pdparams", "m.bin", "m"])
def test_content_decides(saved, tmp_path, name):
    contents = [saved(WEIGHTS).read_bytes(), tensorhaul.dumps(WEIGHTS)]
    tensorhaul.save(WEIGHTS, paddles := io.BytesIO(), format="pdparams")
    for content in (*contents, paddles.getvalue()):
        (path := tmp_path / "alone" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        with open(path, "rb") as file, piped(content) as pipe:
            for source in (path, file, pipe, content, *([path.parent] if "." in name else [])):
                assert_same(tensorhaul.load(source), WEIGHTS)


def _tar(*names):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    return file.getvalue()


def _zip(name, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, pickle.dumps({}))
    return file.getvalue()


SOUND = {
    "tar format of torch": _tar("sys_info", "pickle"),
    "tar archive": _tar("model.ckpt"),
    "npz": _zip("a.npy"),
    "Keras": _zip("model.weights.h5"),
    "torch.export.load": _zip("m/archive_format"),
    "zip archive": _zip("notes.txt"),
    "deflate": _zip("m/data.pkl", zipfile.ZIP_LZMA),
    "protocol 0": pickle.dumps({"a": 1}, 0),
    "ONNX": b"\x08\x09\x12\x07pytorch" + bytes(range(128, 256)),
    "none of the formats": floats(100).tobytes(),
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_file_is_named_and_not_called_damaged(tmp_path, kind):
    (path := tmp_path / "m.bin").write_bytes(SOUND[kind])
    with pytest.raises(FormatError) as caught:
        tensorhaul.load(path)
    message = str(caught.value).removeprefix(str(path))
    assert kind in message and "ownload" not in message and "damaged" not in message


LIGHTNING = """
    import argparse, pathlib, torch, pytorch_lightning as pl

    class Model(pl.LightningModule):
        def __init__(self, options, folder):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            adam = torch.optim.Adam(self.parameters())
            return [adam], [torch.optim.lr_scheduler.MultiStepLR(adam, [1])]

    folder = pathlib.Path(sys.argv[1])
    best = pl.callbacks.ModelCheckpoint(folder, "best", monitor="loss")
    callbacks = [best, pl.callbacks.EarlyStopping("loss"), pl.callbacks.Timer("00:01:00:00")]
    trainer = pl.Trainer(max_epochs=2, callbacks=callbacks, logger=False, accelerator="cpu")
    batches = torch.utils.data.DataLoader(torch.ones(2, 3))
    trainer.fit(Model(argparse.Namespace(rate=1), folder), batches)
"""


def test_a_real_lightning_checkpoint(tmp_path):
    run_python(LIGHTNING, tmp_path)
    theirs = torch.load(tmp_path / "best.ckpt", weights_only=False)
    loaded = load_with_one_warning(tmp_path, "Counter")
    assert_same({name: loaded[name] for name in theirs["state_dict"]}, theirs["state_dict"])
    moment = theirs["optimizer_states"][0]["state"][0]["exp_avg"]
    assert np.array_equal(loaded["optimizer_states.0.state.0.exp_avg"], moment)

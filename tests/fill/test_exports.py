"""Paddle's inference exports and optimizer files, whose generated names may have moved."""

import copy
import itertools
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn

import tensorhaul

from support import floats

pytestmark = pytest.mark.filterwarnings("ignore::Warning:paddle")
IMAGE = floats(2, 3, 6, 6)


class Net(nn.Layer):
    def __init__(self, norm=True):
        super().__init__()
        self.conv = nn.Conv2D(3, 4, 3)
        self.norm = nn.BatchNorm2D(4) if norm else nn.Identity()
        self.stack = nn.Sequential(*(nn.Linear(4, 4) for _ in range(11)))
        self.twin = copy.deepcopy(self.stack[0])
        self.twin.weight.set_value(paddle.rand([4, 4]))
        self.register_buffer("mean", paddle.rand([3, 1, 1]))
        self.register_buffer("steps", paddle.arange(4.0), persistable=False)

    def forward(self, x):
        x = self.norm(self.conv(x - self.mean)).mean([2, 3]) + self.steps
        return self.twin(self.stack(x))


def built(make=Net, after=0):
    """As in a new process, which has first built so many other layers."""
    with paddle.utils.unique_name.guard():
        for _ in range(after):
            nn.Linear(1, 1), nn.Conv2D(1, 1, 1)
        return make()


def exported(model, folder, shape=IMAGE.shape):
    model.eval()
    paddle.jit.save(model, f"{folder}/inference", input_spec=[paddle.static.InputSpec(shape)])
    return folder / "inference.pdiparams"


def assert_equal(one, other):
    assert tensorhaul.diff(one.state_dict(), other.state_dict()).equal


@pytest.mark.parametrize("is_copied", [False, True])
def test_an_export_fills_a_layer_whatever_was_built_first(tmp_path, is_copied):
    model = built(after=2)
    file = exported(copy.deepcopy(model) if is_copied else model, tmp_path)
    for after in (0, 2, 3, 95):
        tensorhaul.load_into(layer := built(after=after), file)
        assert_equal(layer, model)
    tensorhaul.convert(tmp_path, tmp_path / "converted/")
    tensorhaul.load_state(tmp_path / "converted", into=(layer := built()))
    assert_equal(layer, model)


def test_folded_batch_norm_is_explained(tmp_path):
    file = exported(built(lambda: Net(norm=False)), tmp_path)
    layer = built()
    before = tensorhaul.dumps(layer)
    with pytest.raises(tensorhaul.NoMatchError, match="folded"):
        tensorhaul.load_into(layer, file)
    with pytest.warns(UserWarning, match="folded.*Nothing was loaded"):
        tensorhaul.load_into(layer, file, strict=False)
    with pytest.raises(tensorhaul.NoMatchError, match="folded"):
        tensorhaul.load_state(file, into=layer)
    assert tensorhaul.dumps(layer) == before


def replacing(position, width=4):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model[position] = nn.Linear(4, width)
    return model


def test_a_replaced_layer_matches_only_where_its_place_is_sure(tmp_path):
    def plain(width=4):
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, width))

    model = built(lambda: replacing(3, width=2))
    file = exported(model, tmp_path, (1, 4))
    tensorhaul.load_into(layer := built(lambda: plain(2)), file)
    assert_equal(layer, model)
    with pytest.raises(tensorhaul.NoMatchError, match="another shape"):
        tensorhaul.load_into(built(plain), file)
    with pytest.raises(tensorhaul.NoMatchError, match="same steps"):
        tensorhaul.load_into(built(plain), exported(built(lambda: replacing(1)), tmp_path, (1, 4)))


def test_buffers_that_nothing_tells_apart_are_not_guessed():
    layer = built(lambda: nn.Linear(2, 2))
    layer.register_buffer("mean", paddle.zeros([2]))
    layer.register_buffer("std", paddle.ones([2]))
    export = {"linear_7.w_0": floats(2, 2), "linear_7.b_0": floats(2)}
    export |= {"eager_tmp_0": floats(2), "eager_tmp_1": floats(2)}
    with pytest.raises(tensorhaul.NoMatchError, match="which buffer is which"):
        tensorhaul.load_into(layer, export)
    assert tensorhaul.load_into(layer, export, strict=False).missing == ["mean", "std"]
    np.testing.assert_array_equal(layer.weight.numpy(), export["linear_7.w_0"])


def step(model, optimizer):
    loss = model(paddle.to_tensor(IMAGE)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss.item()


@pytest.mark.parametrize("frozen", [0, 3])
@pytest.mark.parametrize("after", [0, 3, 4, 40])
def test_an_optimizers_file_resumes_after_the_names_have_moved(tmp_path, after, frozen):
    def run():
        model = Net()
        for parameter in model.stack[:frozen].parameters():
            parameter.stop_gradient = True
        return model, paddle.optimizer.AdamW(0.01, parameters=model.parameters())

    model, optimizer = built(run, after=3)
    step(model, optimizer)
    paddle.save(model.state_dict(), f"{tmp_path}/m.pdparams")
    paddle.save(optimizer.state_dict(), f"{tmp_path}/m.pdopt")
    resumed = built(run, after)
    tensorhaul.load_into(resumed[0], tmp_path / "m.pdparams")
    with warnings.catch_warnings():
        if frozen and after != 3:  # eight equal layers fit among eleven in several places
            warnings.filterwarnings("ignore", ".*would fit others too")
        tensorhaul.load_state(tmp_path / "m.pdopt", into=resumed[1])
    assert [step(*resumed) for _ in range(3)] == [step(model, optimizer) for _ in range(3)]


def test_master_weights_follow_their_parameters(tmp_path):
    def run():
        half = {"dtype": "float16", "default_initializer": nn.initializer.Constant(1)}
        parameters = [nn.Linear(2, 2).create_parameter([2], **half) for _ in range(2)]
        optimizer = paddle.optimizer.AdamW(parameters=parameters, multi_precision=True)
        optimizer._create_accumulators(
            paddle.static.default_main_program().global_block(), parameters
        )
        return [optimizer._master_weights[p.name] for p in parameters], optimizer

    masters, optimizer = built(run)
    for master in masters:
        master.set_value(paddle.rand(master.shape))
    paddle.save(optimizer.state_dict(), f"{tmp_path}/m.pdopt")
    restored, other = built(run, after=1)
    tensorhaul.load_state(tmp_path / "m.pdopt", into=other)
    assert [master.tolist() for master in restored] == [master.tolist() for master in masters]


def test_an_optimizer_of_another_model_is_refused(tmp_path):
    model = built()
    step(model, optimizer := paddle.optimizer.Adam(parameters=model.parameters()))
    paddle.save(optimizer.state_dict(), f"{tmp_path}/m.pdopt")
    other = paddle.optimizer.Adam(parameters=built(lambda: Net(norm=False), 1).parameters())
    with pytest.raises(ValueError, match="1 'batch_norm2d' layers are saved, and the model has 0"):
        tensorhaul.load_state(tmp_path / "m.pdopt", into=other)
    assert not other.state_dict()


@pytest.mark.parametrize("widths", [(2, 3, 4, 5), (2, 2, 2, 2)])
def test_some_layers_state_goes_where_it_fits_or_is_warned_of(tmp_path, widths):
    def run():
        model = nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))
        return model, paddle.optimizer.Adam(parameters=model.parameters())

    model, optimizer = built(run)
    model[1:](paddle.ones([widths[1]])).sum().backward()
    optimizer.step()
    paddle.save(optimizer.state_dict(), f"{tmp_path}/m.pdopt")
    model, optimizer = built(run, after=1)
    if widths[0] == widths[1]:
        with pytest.warns(RuntimeWarning, match="would fit others too"):
            tensorhaul.load_state(tmp_path / "m.pdopt", into=optimizer)
    else:
        tensorhaul.load_state(tmp_path / "m.pdopt", into=optimizer)
        assert set(optimizer._accumulators["moment1"]) == {p.name for p in model[1:].parameters()}

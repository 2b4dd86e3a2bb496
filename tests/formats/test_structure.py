"""The record of a state's nesting and plain values."""

import json

import pytest

from tensorhaul._formats import annotations, structure
from tensorhaul._formats.structure import STORED_NAMES, Noted, TensorRef, Unbuilt


@pytest.mark.parametrize(
    ("node", "is_foreign", "version"),
    [
        ({"a": ["unbuilt", Noted({}, {})]}, False, 1),
        ({"a": 1}, True, 2),
        ({Unbuilt("torch.float32"): [Unbuilt("<a.\udcff>")]}, False, 2),
    ],
)
def test_a_record_has_the_oldest_version_that_holds_it(node, is_foreign, version):
    metadata = structure.encode(node, is_foreign)
    assert json.loads(metadata[annotations.STATE])["version"] == version
    assert structure.is_foreign(metadata, "file") is is_foreign
    assert structure.dumps(structure.decode(metadata, "file")) == structure.dumps(node)


def test_an_optimizers_notes_follow_renamed_tensors():
    moments = {0: TensorRef("optim.0", "torch")}
    node = {"optim": [Noted(moments, {STORED_NAMES: [["gone.a", "model.a"], [], ["model.b"]]})]}
    renamed = structure.with_renamed_parameters(node, {"model.a": "net.z"})
    assert renamed == {"optim": [Noted(moments, {STORED_NAMES: [["net.z"], [], ["model.b"]]})]}

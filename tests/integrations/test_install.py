"""`install`, each case in a process of its own."""

import os
from pathlib import Path

import pytest

from support import run_python

LIBRARY = """
import safetensors
import safetensors.numpy as module
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file as load

def homes():
    import safetensors.numpy
    from safetensors.numpy import save
    names = [safetensors.__name__, module.__name__, safe_open.__module__, load.__module__]
    return {name.startswith("tensorhaul") for name in [*names, save.__module__]}

def catches():
    try:
        safe_open(__file__, "np")
    except SafetensorError as error:
        return isinstance(error, safetensors.SafetensorError)
"""


@pytest.mark.parametrize("first", ["import library", "pass"])
def test_before_or_after_other_imports_and_back(tmp_path, first):
    (tmp_path / "library.py").write_text(LIBRARY)
    code = f"""
        {first}
        for _ in range(2):
            tensorhaul.install()
            tensorhaul.install()
            import library
            print(library.homes(), library.catches())
            tensorhaul.uninstall()
            tensorhaul.uninstall()
            print(library.homes(), library.catches())
    """
    assert run_python(code, cwd=tmp_path).splitlines() == ["{True} True", "{False} True"] * 2


def test_without_the_original(tmp_path):
    import safetensors

    site = Path(safetensors.__file__).parent.parent
    for item in site.iterdir():
        if not item.name.startswith("safetensors"):
            (tmp_path / item.name).symlink_to(item)
    code = f"""
        import importlib.metadata, importlib.util
        sys.path[sys.path.index({str(site)!r})] = {str(tmp_path)!r}
        assert importlib.util.find_spec("safetensors") is None
        tensorhaul.install()
        from safetensors.numpy import load, save
        from transformers import AutoModel
        print(importlib.metadata.version("safetensors"), load(save({{"a": np.ones(1)}})))
        tensorhaul.uninstall()
        print(importlib.util.find_spec("safetensors"))
    """
    assert run_python(code).splitlines() == ["0.8.0 {'a': array([1.])}", "None"]


ECOSYSTEM = """
    import torch, transformers, huggingface_hub, paddle
    from tensorhaul._write import file_writer as writer
    from tensorhaul._formats.safetensors import header as format

    source, folder = sys.argv[1:]
    if source == "tiny":
        config = transformers.LlamaConfig(
            vocab_size=4000, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
            num_attention_heads=2, tie_word_embeddings=True,
        )
        transformers.LlamaForCausalLM(config).save_pretrained(source := folder + "/tiny")
    load = transformers.AutoModelForCausalLM.from_pretrained
    logits = lambda model: model(torch.arange(9)[None]).logits
    expected = logits(load(source))

    calls = []
    def counted(function):
        return lambda *args, **keywords: (calls.append(1), function(*args, **keywords))[1]
    format.parse, writer.fill = counted(format.parse), counted(writer.fill)
    def through_us(work):
        calls.clear()
        result = work()
        assert calls
        return result

    tensorhaul.install()
    model = through_us(lambda: load(source))
    assert torch.equal(logits(model), expected)
    size = sum(p.nbytes for p in model.parameters()) // 3
    through_us(lambda: model.save_pretrained(folder + "/shards", max_shard_size=size))
    assert len(calls) > 1
    assert torch.equal(logits(through_us(lambda: load(folder + "/shards"))), expected)

    os.mkdir(hub := folder + "/hub")
    through_us(lambda: huggingface_hub.save_torch_model(model, hub))
    model.model.norm.weight.data.zero_()
    through_us(lambda: huggingface_hub.load_torch_model(model, hub))
    assert torch.equal(logits(model), expected)
    file = hub + "/model.safetensors"
    for state in (
        through_us(lambda: torch.load(file)),
        through_us(lambda: huggingface_hub.load_state_dict_from_file(file)),
    ):
        assert torch.equal(state["model.norm.weight"], model.model.norm.weight)

    layer, file = paddle.nn.Linear(2, 3), folder + "/paddle.safetensors"
    through_us(lambda: paddle.save(layer.state_dict(), file, safetensors=True))
    state = through_us(lambda: paddle.load(file, safetensors=True))
    assert np.array_equal(state["weight"].numpy(), layer.weight.numpy())

    tensorhaul.uninstall()
    calls.clear()
    print(torch.equal(logits(load(folder + "/shards")), expected), calls)
"""


@pytest.mark.parametrize(
    "source", ["tiny", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)]
)
def test_other_libraries_go_through_us(source, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1"} if source == "tiny" else {}
    assert run_python(ECOSYSTEM, source, tmp_path, env=os.environ | offline) == "True []"

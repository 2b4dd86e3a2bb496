"""`--load-format tensorhaul` in vLLM's official wheel. Each group of ranks starts once."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tensorhaul

from support.launching import launch
from support.servers import Server

HUB = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 256}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    llama = transformers.LlamaConfig(**SMALL)
    moe = transformers.Qwen3MoeConfig(
        **SMALL, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=512
    )
    torch.manual_seed(0)
    for name, config in {"llama": llama, "other": llama, "moe": moe}.items():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(root / name, max_shard_size="4MB" if name == "moe" else "500KB")
    weights = {}
    for file in (root / "llama").glob("*.safetensors"):
        weights |= load_file(file)
    for name in ("bare", "pickled", "repeated", "cut", "unsorted"):
        (root / name).mkdir()
        shutil.copy(root / "llama/config.json", root / name)
    torch.save(weights, root / "pickled/pytorch_model.bin")
    backwards = {name: weights[name] for name in sorted(weights, reverse=True)}
    tensorhaul.save(backwards, root / "unsorted", max_shard_size="500KB")
    wrong = {"model.norm.weight": weights["model.norm.weight"] + 1}
    save_file(weights | wrong, root / "repeated/part-9.safetensors")
    save_file({name: weights[name] for name in wrong}, root / "repeated/part-10.safetensors")
    save_file(wrong, root / "llama/not-in-the-index.safetensors")
    data = (root / "repeated/part-9.safetensors").read_bytes()
    (root / "cut/model.safetensors").write_bytes(data[:-100])
    return root


@pytest.fixture(scope="module")
def server(models):
    files = {f"llama/{file.name}": file.read_bytes() for file in (models / "llama").iterdir()}
    with Server(files) as server:
        yield server


def ours(model, options=None, **arguments):
    options = {"model_loader_extra_config": options or {}, "load_format": "tensorhaul"}
    return {"model": model, **options, **arguments}


def run(size, folder, cases):
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_REGION", "us-east-1")
        patch.setenv("AWS_ALLOW_HTTP", "true")
        ranks = launch(size, Path(__file__).with_name("vllm_rank.py"), folder, timeout=600)
    for code, output in ranks:
        assert code == 0, output
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.fixture(scope="module")
def common(models, server):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            patch.setenv(name, server.url)
        yield {
            "default": {"model": models / "llama"},
            "folder": ours(models / "llama", {"max_memory": "200KB"}),
            "whole": ours(models / "llama", whole=True),
            "http": ours(models / "bare", {"weights": f"{server.url}/llama/"}),
            "s3": ours(models / "bare", {"weights": "s3://llama/model.safetensors.index.json"}),
            "model_weights": ours(models / "bare", model_weights=f"{server.url}/llama/"),
        }


@pytest.fixture(scope="module")
def one(common, models, server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    url = {"weights": f"{server.url}/llama/"}
    releasing = {"release_weight_page_cache": True}
    cases = {
        "default unsorted": {"model": models / "unsorted", **releasing},
        "unsorted": ours(models / "unsorted", **releasing),
        "unsorted path": ours(models / "bare", {"weights": models / "unsorted"}, **releasing),
        "releasing url": ours(models / "bare", url, **releasing),
        "pickled": ours(models / "pickled"),
        "repeated": ours(models / "repeated"),
        "default other": {"model": models / "other"},
        "reload": ours(models / "bare", url, then=models / "other"),
        "cut": ours(models / "cut"),
        "absent": ours(models / "bare", {"weights": f"{server.url}/absent/"}),
        "misspelt": ours(models / "llama", {"wieghts": "x"}),
        "s3 in model_weights": ours(models / "bare", model_weights="s3://llama/"),
        "default hub": {"model": HUB},
        "hub": ours(HUB, revision="main"),
        "offline": ours(HUB),
        "hf": ours(HUB, {"weights": f"hf://{HUB}"}),
        "ignored": ours(HUB, download_dir=folder / "cache", ignore_patterns=["*.safetensors"]),
    }
    return run(1, folder, common | cases)[0]


@pytest.fixture(scope="module")
def two(common, models, tmp_path_factory):
    experts = {"enable_expert_parallel": True, "enable_ep_weight_filter": True}
    cases = {"default moe": {"model": models / "moe", **experts}}
    cases |= {"moe": ours(models / "moe", **experts)}
    # The first case sets up the groups, and only a model with experts gets one for them.
    return run(2, tmp_path_factory.mktemp("two"), cases | common)


def assert_same(results, case, reference="default"):
    for name in (case, reference):
        assert "error" not in results[name], results[name]["error"]
    assert results[case]["hashes"] == results[reference]["hashes"]


@pytest.mark.parametrize("case", ["folder", "whole", "http", "s3", "model_weights"])
def test_parameters_equal_the_default_loaders(one, two, case):
    for results in (one, *two):
        assert_same(results, case)
    assert two[0][case]["hashes"] != two[1][case]["hashes"]


@pytest.mark.parametrize("case", ["pickled", "repeated"])
def test_other_folders_that_vllm_accepts(one, case):
    assert_same(one, case)


@pytest.mark.parametrize("case", ["unsorted", "unsorted path"])
def test_names_come_in_the_default_loaders_order(one, models, case):
    assert_same(one, case, "default unsorted")
    assert one[case]["order"] == one["default unsorted"]["order"]
    assert one[case]["order"] != list(tensorhaul.load(models / "unsorted"))
    assert one["http"]["order"] == one["default"]["order"]


def test_the_page_cache_is_released_when_asked(one):
    files = one["default unsorted"]["released"]
    assert len(files) > 1
    assert one["unsorted"]["released"] == one["unsorted path"]["released"] == files
    assert one["folder"]["released"] == one["releasing url"]["released"] == []


@pytest.mark.parametrize("case", ["hub", "offline", "hf"])
def test_hub(one, case):
    assert_same(one, case, "default hub")
    assert one[case]["loader"].startswith("tensorhaul")


def test_another_model_does_not_get_the_first_ones_url(one):
    assert_same(one, "reload", "default other")
    assert one["reload"]["hashes"] != one["default"]["hashes"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("cut", "FormatError"),
        ("absent", "FileNotFoundError"),
        ("misspelt", "wieghts"),
        ("ignored", "Cannot find any model weights"),
        ("s3 in model_weights", "'load_format' must be"),
    ],
)
def test_errors(one, case, words):
    assert words in one[case]["error"]


def test_a_rank_reads_only_its_own_experts(two, models):
    total = sum(file.stat().st_size for file in (models / "moe").glob("*.safetensors"))
    experts = 2 * 8 * 3 * 256 * 512 * 2
    for results in two:
        assert_same(results, "moe", "default moe")
        assert results["moe"]["read"] == pytest.approx(total - experts / 2, rel=0.1)


def test_a_vllm_that_does_not_ask_is_unchanged(one):
    assert one["default"]["loader"] == "vllm.model_executor.model_loader.default_loader"
    assert not one["default"]["imported"]
    assert one["folder"]["imported"]


REGISTRY = """
formats = []
class BaseModelLoader: pass
def register_model_loader(name): return formats.append
"""
DEFAULT_LOADER = """
class DefaultModelLoader:
    def __init__(self, config): self.load_config = config
    def get_all_weights(self): pass
    def _get_weights_iterator(self): pass
    def _prepare_weights(self, model_name_or_path, novelty): pass
"""
ASK = """
from types import SimpleNamespace as Bag
[entry] = registry.formats
try:
    list(entry(Bag(model_loader_extra_config={}))._get_weights_iterator(Bag(model_or_path="m")))
except Exception as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("registry", "default_loader", "then", "words"),
    [
        ("", "", "", "cannot offer --load-format tensorhaul"),
        (REGISTRY, "", ASK, "does not fit this version of vLLM (cannot import"),
        (REGISTRY, "class DefaultModelLoader: pass", ASK, "has no _prepare_weights"),
        (REGISTRY, DEFAULT_LOADER, ASK, "wants 'novelty'"),
    ],
    ids=["registry", "class", "method", "signature"],
)
def test_a_vllm_that_differs(tmp_path, registry, default_loader, then, words):
    package = tmp_path / "vllm/model_executor/model_loader"
    package.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    (package / "weight_utils.py").touch()
    (package / "__init__.py").write_text(registry)
    (package / "default_loader.py").write_text(default_loader)
    script = """
import sys
from tensorhaul._integrations.vllm import register
register(), register()
assert "vllm" not in sys.modules and "torch" not in sys.modules
import vllm.model_executor.model_loader as registry
register()
"""
    command = [sys.executable, "-c", script + then]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert words in done.stdout + done.stderr

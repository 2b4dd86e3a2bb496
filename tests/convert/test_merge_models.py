"""What a merge learns from transformers, what it does without, and what it does to the folder."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

import tensorhaul
from tensorhaul._convert.models import choosing
from tensorhaul._convert.models.model import Change
from tensorhaul._convert.models.places import Whole, Written
from tensorhaul._convert.models.tracing import NotAMoveError, Tracer

from support.architectures import as_trained, disturb

pytestmark = pytest.mark.filterwarnings("ignore::Warning:peft", "ignore::Warning:torch")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 40}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
SAVED = "adapter/adapter_model.safetensors"


def llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | settings))


def mixtral(**settings):
    config = transformers.MixtralConfig(num_local_experts=3, **SIZES | settings)
    return transformers.MixtralForCausalLM(config)


def based(folder, model):
    model.save_pretrained(folder / "base")
    return type(model).from_pretrained(folder / "base")


def train(folder, model, saves_embeddings="auto", **settings):
    usual = {"r": 2, "lora_alpha": 3, "task_type": "CAUSAL_LM", "target_modules": ["q_proj"]}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
    disturb(adapted)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=saves_embeddings)
    return as_trained(adapted)


def merge(folder, **options):
    tensorhaul.merge([folder / "base", folder / "adapter"], folder / "out", **options)


def assert_merges_to(folder, expected, **options):
    merge(folder, **options)
    found, loading = type(expected).from_pretrained(folder / "out", output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
    return found


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def rewrite(file, change):
    safetensors.torch.save_file(change(safetensors.torch.load(file.read_bytes())), file)


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setattr(choosing, "_has_transformers", lambda: False)


@pytest.mark.parametrize("inner", [24, 16, 8], ids=["none", "down is square", "up is square"])
@pytest.mark.parametrize(
    "targets", [["gate_up_proj"], ["down_proj"], ["down_proj", "gate_up_proj"]]
)
def test_stacked_experts(tmp_path, inner, targets):
    model = based(tmp_path, mixtral(intermediate_size=inner))
    parameters = [f"experts.{name}" for name in targets]
    expected = train(tmp_path, model, target_parameters=parameters, alpha_pattern={"down_proj": 7})
    assert_merges_to(tmp_path, expected)
    assert tensorhaul.open(tmp_path / "out").keys() == tensorhaul.open(tmp_path / "base").keys()


def test_square_experts_of_an_earlier_peft(tmp_path):
    """Before 0.19, it took every stack for (in, out)."""
    model = based(tmp_path, mixtral(intermediate_size=16))
    before = model.model.layers[0].mlp.experts.down_proj.detach().clone()
    expected = train(tmp_path, model, target_parameters=["experts.down_proj"])
    edit(tmp_path / "adapter/adapter_config.json", peft_version="0.18.1")
    stack = expected.model.layers[0].mlp.experts.down_proj
    stack.data = before + (stack.data - before).transpose(1, 2)
    assert_merges_to(tmp_path, expected)


def test_an_adapter_with_the_names_of_transformers_4(tmp_path):
    based(tmp_path, mixtral())
    layer = "model.layers.0.block_sparse_moe.experts.1.w3"
    down, up = torch.rand(2, 16), torch.rand(24, 2)
    factors = {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
    tensorhaul.save(factors, tmp_path / SAVED)
    (tmp_path / "adapter/adapter_config.json").write_text('{"lora_alpha": 2}')
    merge(tmp_path)
    expected = tensorhaul.load(tmp_path / "base", "torch")
    expected[f"{layer}.weight"] += up @ down
    torch.testing.assert_close(tensorhaul.load(tmp_path / "out", "torch"), expected)


@pytest.mark.parametrize(
    "respelled",
    [
        lambda name: name.replace("lora_A.", "lora_A.default.").replace("_B.", "_B.default."),
        lambda name: name.replace("lm_head.", "lm_head.modules_to_save.default."),
        lambda name: name.replace("lm_head.", "lm_head.modules_to_save."),
        lambda name: name.replace("_vector", "_vector.default.weight"),
        lambda name: name.replace(".0.", ".0._fsdp_wrapped_module._checkpoint_wrapped_module."),
        lambda name: name.replace("base_model.model.", "_orig_mod.base_model.model."),
    ],
)
def test_other_spellings(tmp_path, respelled):
    expected = train(tmp_path, based(tmp_path, llama()), modules_to_save=["lm_head"], use_dora=True)
    rewrite(tmp_path / SAVED, lambda tensors: {respelled(k): v for k, v in tensors.items()})
    assert_merges_to(tmp_path, expected)


def test_new_tokens_that_are_trained_alone_bring_their_tokenizer(tmp_path):
    model = based(tmp_path, llama(tie_word_embeddings=True))
    model.resize_token_embeddings(44)
    expected = train(tmp_path, model, trainable_token_indices=[43, 40, 41])
    for name in ("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "merges.txt"):
        (tmp_path / "base" / name).write_text('"old"')
    with pytest.warns(RuntimeWarning, match="holds no tokenizer"):
        merge(tmp_path, dry_run=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "trainer_state.json"):
        (tmp_path / "adapter" / name).write_text('"new"')
    assert assert_merges_to(tmp_path, expected).config.tie_word_embeddings
    texts = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert texts["tokenizer.json"] == texts["tokenizer_config.json"] == b'"new"'
    assert texts["merges.txt"] == b'"old"'
    assert not {"added_tokens.json", "trainer_state.json", "README.md"} & texts.keys()


def test_new_rows_that_the_adapter_lacks_are_named(tmp_path):
    model = based(tmp_path, llama())
    model.resize_token_embeddings(44)
    train(tmp_path, model, target_modules=["embed_tokens"])
    with pytest.raises(ValueError, match=r"'lm_head.weight' grew"):
        merge(tmp_path)


def test_a_classifier_gets_its_class_and_labels(tmp_path):
    based(tmp_path, llama())
    labels = {0: "bad", 1: "fair", 2: "good"}
    kind = transformers.LlamaForSequenceClassification
    model = kind.from_pretrained(tmp_path / "base", id2label=labels, pad_token_id=7)
    expected = train(tmp_path, model, task_type="SEQ_CLS")
    expected.config.save_pretrained(tmp_path / "adapter")
    with pytest.warns(RuntimeWarning, match="has no 'lm_head.weight'"):
        config = assert_merges_to(tmp_path, expected).config
    assert (config.id2label, config.architectures) == (labels, [kind.__name__])
    assert config.pad_token_id == 7


@pytest.mark.filterwarnings("ignore:.*which is left out")
def test_a_config_beside_the_adapter_names_its_class(tmp_path):
    based(tmp_path, transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES)))
    model = transformers.BertForTokenClassification.from_pretrained(tmp_path / "base")
    settings = {"target_modules": ["query"], "modules_to_save": ["classifier"], "task_type": None}
    expected = train(tmp_path, model, **settings)
    edit(tmp_path / "adapter/adapter_config.json", auto_mapping=None)
    expected.config.architectures = classes = [type(expected).__name__]
    expected.config.save_pretrained(tmp_path / "adapter")
    assert assert_merges_to(tmp_path, expected).config.architectures == classes


def test_a_classifiers_layer_that_nobody_saved_is_named(tmp_path):
    based(tmp_path, bert())
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    train(tmp_path, model, task_type="SEQ_CLS", target_modules=["query"])
    with pytest.raises(tensorhaul.NoMatchError, match=r"pooler.*random in training"):
        merge(tmp_path)


def test_an_adapter_of_the_body_leaves_the_base_its_head(tmp_path):
    whole = based(tmp_path, llama())
    whole.model = train(tmp_path, whole.model, task_type="FEATURE_EXTRACTION")
    assert_merges_to(tmp_path, whole)


def test_a_head_that_differs_is_not_tied_whatever_the_config_says(tmp_path):
    based(tmp_path, llama())
    edit(tmp_path / "base/config.json", tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    assert_merges_to(tmp_path, train(tmp_path, model, target_modules=["embed_tokens"]))


def test_a_mapping_is_merged_by_the_config_beside_its_file(tmp_path):
    model = based(tmp_path, llama(tie_word_embeddings=True))
    expected = train(tmp_path, model, target_modules=["lm_head"])
    with pytest.warns(RuntimeWarning, match="tie_word_embeddings=False"):
        merged = tensorhaul.merge_lora(tensorhaul.open(tmp_path / "base"), tmp_path / "adapter")
    torch.testing.assert_close(tensorhaul.load(merged, "torch"), dict(expected.state_dict()))


def test_a_repositorys_code_is_not_run(tmp_path):
    expected = train(tmp_path, based(tmp_path, llama()))
    (tmp_path / "base/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    for model_type in ("llama", "own"):
        edit(tmp_path / "base/config.json", auto_map=classes, model_type=model_type)
        merge(tmp_path)
        found = tensorhaul.load(tmp_path / "out", "torch")
        torch.testing.assert_close(found, dict(expected.state_dict()))
    assert not (tmp_path / "ran").exists()


def test_a_module_that_was_saved_from_a_quantised_base(tmp_path):
    based(tmp_path, llama(hidden_size=64, intermediate_size=64))
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage="float32")
    model = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=settings
    )
    model.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp", "lm_head"])
    adapted = peft.get_peft_model(model, config)
    adapted.base_model.model.lm_head.modules_to_save.default.weight.data += 1
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(tensorhaul.UnsupportedError, match="dequantize=True"):
        merge(tmp_path)
    merge(tmp_path, dequantize=True)
    expected = tensorhaul.load(tmp_path / "base", "torch", dequantize=True)
    expected["lm_head.weight"] += 1
    torch.testing.assert_close(tensorhaul.load(tmp_path / "out", "torch"), expected)


@pytest.mark.usefixtures("no_transformers")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (40, {"target_modules": "all-linear"}),
        (40, {"target_modules": ["lm_head"]}),
        (40, {"trainable_token_indices": [3]}),
        (44, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (44, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*holds no tokenizer")
def test_without_transformers_the_unambiguous_is_merged(tmp_path, is_tied, rows, settings):
    model = based(tmp_path, llama(tie_word_embeddings=is_tied))
    model.resize_token_embeddings(rows)
    assert_merges_to(tmp_path, train(tmp_path, model, **settings))


@pytest.mark.usefixtures("no_transformers")
@pytest.mark.parametrize("setting", ["target_modules", "modules_to_save"])
def test_without_transformers_a_head_gets_its_usual_name_with_a_warning(tmp_path, setting):
    model = based(tmp_path, llama(tie_word_embeddings=True, intermediate_size=SIZES["vocab_size"]))
    expected = train(tmp_path, model, **{setting: ["embed_tokens"]})
    with pytest.warns(RuntimeWarning, match="which most models call it"):
        assert_merges_to(tmp_path, expected)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def gpt_oss():
    sizes = SIZES | {"intermediate_size": 16, "num_local_experts": 2, "num_experts_per_tok": 1}
    return transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes))


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (bert, {"target_modules": ["word_embeddings"], "task_type": None}),
        (mixtral, {"target_modules": "all-linear"}),
        (gpt_oss, {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_what_is_in_doubt_asks_for_transformers(tmp_path, monkeypatch, make, settings):
    expected = train(tmp_path, based(tmp_path, make()), **settings)
    assert_merges_to(tmp_path, expected, dedupe=True)
    monkeypatch.setattr(choosing, "_has_transformers", lambda: False)
    with pytest.raises(tensorhaul.Error, match=r"pip install \"tensorhaul\[transformers\]"):
        merge(tmp_path)


def siglip(folder):
    config = transformers.SiglipConfig(text_config=SIZES, vision_config=SIZES | {"image_size": 32})
    return based(folder, transformers.SiglipModel(config))


def test_an_adapter_of_one_tower(tmp_path):
    whole = siglip(tmp_path)
    tower = transformers.SiglipVisionModel.from_pretrained(tmp_path / "base")
    whole.vision_model = train(tmp_path, tower, task_type=None)
    assert_merges_to(tmp_path, whole)
    edit(tmp_path / "adapter/adapter_config.json", auto_mapping=None)
    with pytest.raises(tensorhaul.NoMatchError, match="whether it is for a Siglip"):
        merge(tmp_path)


@pytest.mark.parametrize("key", ["attention", "out_proj"])
def test_multi_head_attention_has_one_alpha(tmp_path, key):
    settings = {"target_modules": ["attention"], "alpha_pattern": {key: 32}, "task_type": None}
    assert_merges_to(tmp_path, train(tmp_path, siglip(tmp_path), **settings))


@pytest.mark.parametrize(
    "settings", [{"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [3]}]
)
def test_a_layer_that_does_more_than_apply_its_weight(tmp_path, monkeypatch, settings):
    class Normed(torch.nn.Embedding):
        def forward(self, tokens):
            return torch.nn.functional.normalize(super().forward(tokens), dim=-1)

    train(tmp_path, based(tmp_path, llama()), **settings)
    monkeypatch.setattr(torch.nn, "Embedding", Normed)
    with pytest.raises(tensorhaul.UnsupportedError, match="does more than apply"):
        merge(tmp_path)


def test_a_padded_embedding_that_is_cut_to_its_tokenizer(tmp_path):
    model = based(tmp_path, llama())
    model.resize_token_embeddings(36)
    expected = train(tmp_path, model)
    (tmp_path / "adapter/tokenizer.json").write_text("{}")
    assert_merges_to(tmp_path, expected)
    assert (tmp_path / "out/tokenizer.json").exists()


@pytest.mark.parametrize("head", ["letters", "boxes", "regression"])
def test_other_heads_of_a_new_size(tmp_path, head):
    sizes = SIZES | {"num_conv_pos_embedding_groups": 2, "image_size": [32, 32]}
    name, before, after, saved = {
        "letters": ("Wav2Vec2ForCTC", {"conv_dim": [4] * 7}, {"vocab_size": 9}, "lm_head"),
        "boxes": ("YolosForObjectDetection", {}, {"num_labels": 5}, "class_labels_classifier"),
        "regression": (
            "LlamaForSequenceClassification",
            {"problem_type": "single_label_classification"},
            {"num_labels": 1, "problem_type": None},
            "score",
        ),
    }[head]
    kind = getattr(transformers, name)
    based(tmp_path, kind(kind.config_class(**sizes | before)))
    config = kind.config_class(**sizes | before | after)
    model = kind.from_pretrained(tmp_path / "base", config=config, ignore_mismatched_sizes=True)
    settings = {"target_modules": r".*(q_proj|query)", "modules_to_save": [saved]}
    assert_merges_to(tmp_path, train(tmp_path, model, False, task_type=None, **settings))


MOVES = {
    "stack": lambda a, b: torch.stack([a, b], -1).flatten(1),
    "interleave": lambda a, b: a.view(2, 2, 6).transpose(0, 1).reshape(4, 6),
    "chunk": lambda a, b: torch.cat([a, b], 1).chunk(3, -1)[1].contiguous(),
    "unbind": lambda a, b: a.t().unbind()[2],
    "index": lambda a, b: b.unflatten(1, (2, 3)).permute(2, 0, 1)[1:, -1].float(),
}


@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_a_traced_move_runs_both_ways(move, is_added):
    real = {"a": torch.arange(24.0).reshape(4, 6), "b": -torch.arange(1.0, 25).reshape(4, 6)}
    stored = tensorhaul.open(real).lazy()
    tracer = Tracer()
    stand_ins = [tracer.stand_in(Whole(name, (4, 6))) for name in real]
    with tracer:
        result = MOVES[move](*stand_ins)
    place = tracer.place_of(result)
    before = MOVES[move](*real.values())
    assert torch.equal(place.read(stored).read("torch"), before)

    new = torch.rand(before.shape) + 100
    written = Written(stored)
    written.change(place, Change(tensorhaul.open({"new": new}).lazy()["new"], is_added))
    after = tensorhaul.load(written.tensors, "torch")
    assert torch.equal(MOVES[move](*after.values()), new + before * is_added)
    assert sum(int((after[name] != real[name]).sum()) for name in real) == new.numel()


@pytest.mark.parametrize("compute", [lambda a: a + 1, lambda a: a[::2], lambda a: a[[1, 0]]])
def test_what_is_no_plain_move_is_noticed(compute):
    tracer = Tracer()
    stand_in = tracer.stand_in(Whole("a", (4, 6)))
    with pytest.raises(NotAMoveError), tracer:
        compute(stand_in)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_later_adapters_frozen_head_undoes_nothing(tmp_path, is_tied):
    base = based(tmp_path, llama(tie_word_embeddings=is_tied))
    expected = base.lm_head.weight.detach().clone()
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        model = type(base).from_pretrained(tmp_path / "base")
        trained = train(folder, model, saves_embeddings=True, target_modules=["lm_head"])
        expected += trained.lm_head.weight.detach() - base.lm_head.weight.detach()
    tensorhaul.merge([tmp_path / "base", *(f / "adapter" for f in folders)], tmp_path / "out")
    torch.testing.assert_close(
        tensorhaul.load(tmp_path / "out", "torch")["lm_head.weight"], expected
    )

    train(tmp_path, type(base).from_pretrained(tmp_path / "base"), modules_to_save=["lm_head"])
    with pytest.warns(RuntimeWarning, match="replaces what earlier adapters changed"):
        sources = [tmp_path / "base", folders[0] / "adapter", tmp_path / "adapter"]
        tensorhaul.merge(sources, tmp_path / "out")

"""Tiny models of transformers' architectures, and a check of an adapter's merge into one."""

import copy
import functools

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

import tensorhaul

# For each family, the name of transformers' mapping and PEFT's task.
FAMILIES = {
    "causal": ("CAUSAL_LM", "CAUSAL_LM"),
    "masked": ("MASKED_LM", None),
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM", "SEQ_2_SEQ_LM"),
    "classifier": ("SEQUENCE_CLASSIFICATION", "SEQ_CLS"),
    "vision": ("IMAGE_CLASSIFICATION", None),
    "vision-language": ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"),
}
ADAPTERS = ("linear layers", "saved head", "saved embedding", "grown vocabulary")

_MOST_PARAMETERS = 12_000_000
_VOCABULARY = 96
_SIZES = {
    32: "hidden_size d_model n_embd n_embed embed_dim dim emb_dim embedding_size out_hidden_size "
    "word_embed_proj_dim projection_dim attention_hidden_size pooler_hidden_size lru_width "
    "output_embedding_size input_embedding_size cross_attention_hidden_size encoder_hidden_size",
    48: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim dff "
    "ffn_hidden_size d_inner intermediate_size_mlp dense_intermediate_size mlp_dim",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    16: "head_dim d_kv d_head kv_channels kv_lora_rank q_lora_rank v_head_dim global_head_dim "
    "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim "
    "mamba_d_state state_size ssm_state_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_attention_heads num_heads n_head n_heads num_key_value_heads attention_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_topk moe_k "
    "linear_num_key_heads linear_num_value_heads mamba_n_heads mamba_num_heads "
    "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers",
    1: "n_group topk_group first_k_dense_replace expand mamba_expand n_groups mamba_n_groups",
    _VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size "
    "vocab_size_per_layer_input entity_vocab_size",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_OFTEN_UNSET = ("head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok")
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")


class NotBuiltError(Exception):
    """transformers or PEFT cannot make, save or load this case, so it says nothing of a merge."""


def model_types(family):
    return list(getattr(modeling_auto, f"MODEL_FOR_{FAMILIES[family][0]}_MAPPING_NAMES"))


def _class_of(family, model_type):
    names = getattr(modeling_auto, f"MODEL_FOR_{FAMILIES[family][0]}_MAPPING_NAMES")[model_type]
    return getattr(transformers, names if isinstance(names, str) else names[0])


def _shrunk(settings, keep):
    layers = next((settings[key] for key in _LAYER_COUNTS if key in settings), None)
    return {key: _small(str(key), value, layers, keep) for key, value in settings.items()}


def _small(key, value, layers, keep):
    if key in keep or key in ("id2label", "label2id"):
        return value
    if isinstance(value, dict):
        return _shrunk(value, keep)
    if value is None:
        return _SMALL[key] if key in _OFTEN_UNSET and "what is unset" not in keep else None
    if key in _SMALL and type(value) is int:
        return min(value, _SMALL[key])
    if key == "mrope_section":
        return [2, 3, 3]
    if key.endswith(("_token_id", "_token_index")) and "vocab_size" not in keep:
        return min(value, _VOCABULARY - 1) if isinstance(value, int) else _VOCABULARY - 1
    is_for_each_layer = isinstance(value, list) and len(value) == layers and layers > 2
    if is_for_each_layer and "num_hidden_layers" not in keep:
        return [value[0], value[-1]]
    return value


@functools.cache
def _tiny_config(kind, model_type):
    """The smallest of a few attempts that can be built, and one that runs if any does."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    heads = [key for key in _SMALL if "head" in key]
    widths = [key for key in _SMALL if _SMALL[key] == 32]
    built = None
    for keep in ((), ("what is unset",), _LAYER_COUNTS, heads, heads + widths, ("vocab_size",)):
        try:
            config = config_class.from_dict(_shrunk(config_class().to_dict(), keep))
            if not isinstance(config, kind.config_class):
                config = config.get_text_config()
            with torch.device("meta"):
                if kind(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
                    continue
            model = kind(copy.deepcopy(config))
        except Exception:
            continue
        built = built or config
        if outputs_of(model) is not None:
            return config
    if built is None:
        raise NotBuiltError("no tiny config")
    return built


def outputs_of(model):
    """None for a model that needs other inputs than tokens or pixels."""
    torch.manual_seed(0)
    config = model.config
    if model.main_input_name == "pixel_values" and not model.can_generate():
        size = getattr(config, "image_size", 64)
        size = [size, size] if isinstance(size, int) else size
        inputs = {"pixel_values": torch.rand(1, getattr(config, "num_channels", 3), *size)}
    else:
        ending = getattr(config, "eos_token_id", None)
        ending = ending if isinstance(ending, int) and ending < _VOCABULARY else 4
        inputs = {"input_ids": torch.tensor([[5, 9, 40, 7, 11, 23, 6, ending]])}
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"]
    try:
        with torch.no_grad():
            logits = model.eval()(**inputs).logits
    except Exception:
        return None
    return logits if logits.isfinite().all() else None


def disturb(adapted):
    """As training would."""
    torch.manual_seed(0)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 16


def as_trained(adapted):
    """PEFT's merge, but with each layer's update kept from the layers that it is tied to."""
    for module in adapted.modules():
        if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
            layer = module.get_base_layer()
            if isinstance(getattr(layer, "weight", None), torch.nn.Parameter):
                layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    return adapted.merge_and_unload()


def _path_of(model, getter):
    layer = getattr(model, getter)()
    paths = [path for path, module in model.named_modules() if module is layer]
    if not paths or not list(layer.parameters()):
        raise NotBuiltError(f"no {getter}")
    return paths[0]


def _grow(model):
    """Adds tokens. Returns the modules that grew, apart from those that PEFT saves by itself."""
    before = {name: parameter.shape for name, parameter in model.named_parameters()}
    model.resize_token_embeddings(model.get_input_embeddings().num_embeddings + 8)
    usual = [model.get_input_embeddings(), model.get_output_embeddings()]
    by_peft = {id(parameter) for layer in usual if layer for parameter in layer.parameters()}
    grown = [
        name
        for name, parameter in model.named_parameters()
        if id(parameter) not in by_peft and parameter.shape != before.get(name)
    ]
    return {name.rpartition(".")[0] for name in grown}


def _save_base(family, model_type, folder):
    """A classifier starts from a model that was trained for something else."""
    kind = _class_of(family, model_type)
    config = copy.deepcopy(_tiny_config(kind, model_type))
    if family == "classifier":
        earlier = [
            other for other in ("masked", "seq2seq", "causal") if model_type in model_types(other)
        ]
        kinds = [_class_of(other, model_type) for other in earlier]
        kind = next((other for other in kinds if isinstance(config, other.config_class)), kind)
    torch.manual_seed(0)
    model = kind(config)
    for parameter in model.parameters():  # so that no bias or norm equals another
        parameter.data += torch.randn_like(parameter) / 50
    model.save_pretrained(folder)


def _train(family, model_type, adapter, folder):
    """Saves the base and the adapter, and gives the model as it was trained."""
    if not (folder / "base").exists():
        _save_base(family, model_type, folder / "base")
    is_classifier = family in ("classifier", "vision")
    options = {"output_loading_info": True}
    if family == "classifier" or (is_classifier and adapter == "saved head"):
        options |= {"num_labels": 3, "ignore_mismatched_sizes": True}
    model, loading = _class_of(family, model_type).from_pretrained(folder / "base", **options)
    random = [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]
    if not is_classifier and (random or loading["unexpected_keys"]):
        raise NotBuiltError("transformers does not load what it saved")
    saved = {name.rpartition(".")[0] for name in random}
    if family == "classifier":  # PEFT saves these by itself
        saved = {path for path in saved if not {"classifier", "score"} & set(path.split("."))}
    if adapter == "saved head" and not is_classifier:
        saved.add(_path_of(model, "get_output_embeddings"))
    elif adapter == "saved embedding":
        saved.add(_path_of(model, "get_input_embeddings"))
    elif adapter == "grown vocabulary":
        saved |= _grow(model)
        model.save_pretrained(folder / "resized")
        type(model).from_pretrained(folder / "resized")  # some cannot load their own
    task = FAMILIES[family][1]
    if task == "CAUSAL_LM" and model.config.is_encoder_decoder:
        task = "SEQ_2_SEQ_LM"
    settings = {"r": 2, "lora_alpha": 3, "task_type": task, "modules_to_save": sorted(saved)}
    if "mamba" in model_type or model_type == "nemotron_h":  # PEFT refuses their out_proj
        settings["exclude_modules"] = ["out_proj"]
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **settings))
    disturb(adapted)
    adapted.save_pretrained(folder / adapter, save_embedding_layers=adapter == "grown vocabulary")
    return adapted


def check_merge(family, model_type, adapter, folder):
    """Raises AssertionError if the result is wrong. Says whether its outputs were compared too."""
    try:
        adapted = _train(family, model_type, adapter, folder)
        trained_outputs = outputs_of(adapted.get_base_model())
        expected = as_trained(adapted)
        pefts_outputs = outputs_of(expected)
    except NotBuiltError:
        raise
    except Exception as error:
        raise NotBuiltError(repr(error)) from error
    result = folder / f"{adapter} merged"
    tensorhaul.merge([folder / "base", folder / adapter], result)
    try:
        merged, loading = type(expected).from_pretrained(result, output_loading_info=True)
    except Exception as error:
        raise AssertionError(f"the result does not load: {error!r}") from error
    assert not any(loading.values()), loading
    assert merged.config.architectures == [type(expected).__name__]
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), atol=1e-5, rtol=1e-5)
    if trained_outputs is None:
        return False
    outputs = outputs_of(merged)
    assert outputs is not None, "the result does not run"
    # A model that takes a layer's weight, and never calls it, does not run that layer's update.
    # Training would leave such an update at zero, but `disturb` does not.
    candidates = [each for each in (trained_outputs, pefts_outputs) if each is not None]
    tolerance = 1e-3 * max(1, float(trained_outputs.abs().max()))
    assert any(torch.allclose(outputs, each, atol=tolerance) for each in candidates), "outputs"
    return True

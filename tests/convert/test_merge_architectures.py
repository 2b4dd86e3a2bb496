"""A spread of `sweep_architectures.py`: each is stored, tied or resized in a way of its own."""

import pytest
import transformers  # noqa: F401 (so that `make check` leaves the file out)

from support.architectures import ADAPTERS, check_merge

pytestmark = pytest.mark.filterwarnings("ignore")

ARCHITECTURES = [
    ("causal", "gpt2"),  # Conv1D, and tied
    ("causal", "gpt_neox"),  # a head under another name
    ("causal", "mixtral"),  # experts that are stacked as they are loaded
    ("causal", "gpt_oss"),  # stacks that are (in, out)
    ("causal", "nemotron_h"),  # an infinity in its config
    ("masked", "bert"),  # a tied bias
    ("masked", "nomic_bert"),  # queries, keys and values that are cut apart as they are loaded
    ("seq2seq", "bart"),  # three names for an embedding, and a buffer for each token
    ("seq2seq", "t5"),  # whose outputs are scaled if it is tied
    ("classifier", "llama"),
    ("classifier", "roberta"),
    ("vision-language", "gemma3"),  # a config inside the config
    ("vision-language", "qwen2_5_vl"),
]


@pytest.mark.parametrize(("family", "model_type"), ARCHITECTURES)
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_language_model(tmp_path, family, model_type, adapter):
    check_merge(family, model_type, adapter, tmp_path)


@pytest.mark.parametrize("model_type", ["vit", "dinov2"])
@pytest.mark.parametrize("adapter", ADAPTERS[:3])
def test_a_vision_model(tmp_path, model_type, adapter):
    assert check_merge("vision", model_type, adapter, tmp_path)

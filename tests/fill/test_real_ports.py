"""Published models, ported to Paddle and converted."""

import numpy as np
import paddle
import paddle.vision
import pytest
import torch
import transformers

import tensorhaul

from support import assert_same, floats
from support.shell import run

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]


class Block(torch.nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        nn, stride = torch.nn, width // inputs
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet():
    nn, model = torch.nn, torch.nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.pool = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        model.add_module(f"layer{number}", nn.Sequential(Block(inputs, width), Block(width, width)))
    model.mean, model.fc = (
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(512, 1000),
    )
    return model.eval()


def test_resnet(path):
    source, image = "hf://timm/resnet18.a1_in1k", floats(1, 3, 224, 224)
    tensorhaul.load_into(original := resnet(), source)
    tensorhaul.load_into(twin := paddle.vision.models.resnet18(), source, convention="torch")
    twin.eval()
    expected = original(torch.tensor(image)).detach().numpy()
    np.testing.assert_allclose(twin(paddle.to_tensor(image)).numpy(), expected, 1e-5, 1e-5)
    tensorhaul.save(twin, path)
    tensorhaul.load_into(back := resnet(), path, convention="paddle")
    assert tensorhaul.diff(back.state_dict(), source, select=lambda name: "tracked" not in name)


class Bert(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        nn, exact = paddle.nn, {"layer_norm_eps": 1e-12}
        self.word, self.position, self.token_type = (nn.Embedding(n, 768) for n in (30522, 512, 2))
        self.norm = nn.LayerNorm(768, 1e-12)
        layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", **exact)
        self.encoder, self.pooler = nn.TransformerEncoder(layer, 12), nn.Linear(768, 768)

    def forward(self, tokens):
        fixed = self.position.weight[: tokens.shape[1]] + self.token_type.weight[0]
        states = self.encoder(self.norm(self.word(tokens) + fixed))
        return states, self.pooler(states[:, 0]).tanh()


# From transformers' names to those of torch's own encoder, which Paddle's is the twin of.
RULES = {
    r"^embeddings\.(\w+)_embeddings": r"\1",
    "embeddings.LayerNorm": "norm",
    r"layer\.": "layers.",
    r"attention\.self\.(.)\w+": r"self_attn.\1_proj",
    "attention.output.dense": "self_attn.out_proj",
    "attention.output.LayerNorm": "norm1",
    "intermediate.dense": "linear1",
    "output.dense": "linear2",
    "output.LayerNorm": "norm2",
    "pooler.dense": "pooler",
}


def test_bert(path):
    original = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
    tensorhaul.load_into(twin := Bert(), original.state_dict(), convention="torch", rename=RULES)
    twin.eval()
    tokens = np.array([[101, 7592, 2088, 999, 102]])
    expected = original(torch.tensor(tokens)).to_tuple()
    for ours, theirs in zip(twin(paddle.to_tensor(tokens)), expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), 1e-5, 1e-5)
    tensorhaul.save(twin, path)
    names = tensorhaul.load(original.state_dict(), rename=RULES)
    inverse = dict(zip(names, original.state_dict(), strict=True))
    back = transformers.BertModel(original.config)
    tensorhaul.load_into(back, path, convention="paddle", rename=inverse.get)
    assert_same(back.state_dict(), original.state_dict())


def test_a_converted_model_generates_text(tmp_path):
    run("convert", "hf://HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, "--dtype", "float16")
    generate = transformers.pipeline("text-generation", str(tmp_path), dtype="auto")
    assert generate.model.dtype == torch.float16
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = generate(question, max_new_tokens=12, do_sample=False)
    assert "Paris" in answer[0]["generated_text"][-1]["content"]

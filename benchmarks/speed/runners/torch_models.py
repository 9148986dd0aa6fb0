"""The models as a user would write them. Every PyTorch contender gets the same module."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.arrays import ALPHABET, PADDING, VOCABULARY

Norm = Callable[[int], nn.Module]
GROUP_NORM = partial(nn.GroupNorm, 2)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def device_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 12 * 12, 128), nn.ReLU()),
        nn.Linear(128, 10),
    )


def paper_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 5 * 5, 384), nn.ReLU()),
        *(nn.Linear(384, 192), nn.ReLU()),
        nn.Linear(192, 10),
    )


def femnist_cnn() -> nn.Module:
    """LEAF's, for ten classes."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 2048), nn.ReLU()),
        nn.Linear(2048, 10),
    )


class Pairs(nn.Module):
    """The next character, from embeddings of the last eight pairs of characters."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET**2, 16)
        self.hidden = nn.Linear(8 * 16, 64)
        self.head = nn.Linear(64, ALPHABET)

    def forward(self, windows: Tensor) -> Tensor:
        pairs = windows[:, -9:-1] * ALPHABET + windows[:, -8:]
        return self.head(F.relu(self.hidden(self.embedding(pairs).flatten(1))))


class OwnModule(nn.Module):
    """Its structure is in `forward`, so it cannot be read off a list of layers."""

    def __init__(self) -> None:
        super().__init__()
        self.wide = nn.Linear(784, 96)
        self.narrow = nn.Linear(96, 48)
        self.head = nn.Linear(48, 10)

    def forward(self, images: Tensor) -> Tensor:
        hidden = F.gelu(self.wide(images.flatten(1)))
        return self.head(torch.tanh(self.narrow(hidden)))


class NextCharacter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, 8)
        self.lstm = nn.LSTM(8, 100, num_layers=2, batch_first=True)
        self.head = nn.Linear(100, ALPHABET)

    def forward(self, windows: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(windows))
        return self.head(states[:, -1])


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm = GROUP_NORM) -> None:
        super().__init__()
        conv = partial(_normalised_conv, norm=norm)
        self.first = conv(inputs, outputs, 3, stride)
        self.second = conv(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if stride == 1 else conv(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(features))) + self.skip(features))


def resnet18(norm: Norm = GROUP_NORM) -> nn.Module:
    """The CIFAR form: a 3×3 stem, and no stem pooling."""
    layers = [_normalised_conv(3, 64, 3, 1, norm), nn.ReLU()]
    for inputs, outputs, stride in ((64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)):
        layers.append(ResidualBlock(inputs, outputs, stride, norm))
        layers.append(ResidualBlock(outputs, outputs, 1, norm))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def _normalised_conv(inputs: int, outputs: int, kernel: int, stride: int, norm: Norm) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, norm(outputs))


class Transformer(nn.Module):
    """The next character, from the last twenty. The encoder has torch's default dropout of 0.1."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, 96)
        self.positions = nn.Parameter(0.02 * torch.randn(20, 96))
        layer = nn.TransformerEncoderLayer(96, nhead=4, dim_feedforward=384, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=3)
        self.head = nn.Linear(96, ALPHABET)

    def forward(self, windows: Tensor) -> Tensor:
        states = self.encoder(self.embedding(windows[:, -20:]) + self.positions)
        return self.head(states[:, -1])


class BertWithLora(nn.Module):
    """BERT-Tiny's sizes and default dropout. Only the adapters and the classifier train."""

    def __init__(self) -> None:
        # Here, because their seconds of importing would count against every other workload.
        from peft import LoraConfig, get_peft_model
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        config = BertConfig(
            vocab_size=VOCABULARY,
            hidden_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=512,
            num_labels=10,
            # The base is random. At the default scale, little of a sentence would get through it.
            initializer_range=128**-0.5,
        )
        adapters = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
        self.bert = get_peft_model(BertForSequenceClassification(config), adapters)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.bert(input_ids=tokens, attention_mask=(tokens != PADDING).long()).logits


class VisionTransformer(nn.Module):
    """ViT-Tiny on patches of 4×4, with no dropout, as DeiT trains it."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 192, 4, stride=4)
        self.class_token = nn.Parameter(torch.zeros(1, 1, 192))
        self.positions = nn.Parameter(0.02 * torch.randn(65, 192))
        layer = partial(nn.TransformerEncoderLayer, batch_first=True, norm_first=True)
        self.layers = nn.Sequential(*(layer(192, 3, 768, 0.0, "gelu") for _ in range(12)))
        self.norm = nn.LayerNorm(192)
        self.head = nn.Linear(192, 10)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(len(images), -1, -1), patches], dim=1)
        return self.head(self.norm(self.layers(tokens + self.positions)[:, 0]))


MODELS = {
    "mlp": mlp,
    "device-cnn": device_cnn,
    "paper-cnn": paper_cnn,
    "femnist-cnn": femnist_cnn,
    "pairs": Pairs,
    "own-module": OwnModule,
    "lstm": NextCharacter,
    "resnet18": resnet18,
    "resnet18-bn": partial(resnet18, nn.BatchNorm2d),
    "transformer": Transformer,
    "bert-lora": BertWithLora,
    "vit-tiny": VisionTransformer,
}

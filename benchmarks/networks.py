"""ResNet-50, BERT-base and distilgpt2 in plain PyTorch, with seeded weights."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class ResNetConfig:
    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    classes: int = 1000
    pixels: int = 224


@dataclass(frozen=True)
class TransformerConfig:
    layers: int
    vocabulary: int
    positions: int
    width: int = 768
    heads: int = 12
    tokens: int = 128


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    norm = nn.BatchNorm2d(outputs)
    # With the default statistics every bias is zero, and the exporter shares or drops them.
    nn.init.uniform_(norm.weight, 0.4, 0.9)
    nn.init.normal_(norm.bias, std=0.1)
    return nn.Sequential(conv, norm)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(_conv(inputs, width, 1), nn.ReLU()),
            *(_conv(width, width, 3, stride), nn.ReLU()),
            _conv(width, 4 * width, 1),
        )
        self.side = nn.Identity() if inputs == 4 * width else _conv(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.side(x)).relu()


class ResNet(nn.Module):
    def __init__(self, config: ResNetConfig) -> None:
        super().__init__()
        self.config, channels = config, config.width
        self.body = nn.Sequential(_conv(3, channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        for stage, depth in enumerate(config.depths):
            width = config.width << stage
            for block in range(depth):
                self.body.append(Bottleneck(channels, width, 2 if stage and not block else 1))
                channels = 4 * width
        self.head = nn.Linear(channels, config.classes)

    def inputs(self, batch: int) -> dict[str, Tensor]:
        return {"pixel_values": torch.randn(batch, 3, self.config.pixels, self.config.pixels)}

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.body(pixels.to(self.head.weight.dtype))
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1)).float()


class Layer(nn.Module):
    """GPT-2's layer is causal and normalizes first. BERT's takes a mask and normalizes last."""

    def __init__(self, config: TransformerConfig, is_decoder: bool) -> None:
        super().__init__()
        width, self.config, self.is_decoder = config.width, config, is_decoder
        parts = [3 * width] if is_decoder else [width] * 3
        self.projections = nn.ModuleList(nn.Linear(width, size) for size in parts)
        self.output = nn.Linear(width, width)
        gelu = nn.GELU("tanh" if is_decoder else "none")
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), gelu, nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = _norm(width), _norm(width)

    def attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        width, heads, tokens = self.config.width, self.config.heads, x.shape[1]
        parts = [part for project in self.projections for part in project(x).split(width, -1)]
        q, k, v = (part.view(-1, tokens, heads, width // heads).transpose(1, 2) for part in parts)
        y = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=self.is_decoder)
        return self.output(y.transpose(1, 2).reshape(-1, tokens, width))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.is_decoder:
            x = x + self.attend(self.first_norm(x), mask)
            return x + self.mlp(self.second_norm(x))
        x = self.first_norm(x + self.attend(x, mask))
        return self.second_norm(x + self.mlp(x))


def _norm(width: int) -> nn.Module:
    norm = nn.LayerNorm(width)
    nn.init.normal_(norm.weight, 1, 0.1)
    nn.init.normal_(norm.bias, 0, 0.1)
    return norm


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, is_decoder: bool) -> None:
        super().__init__()
        self.config = config
        self.words = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.positions, config.width)
        self.layers = nn.ModuleList(Layer(config, is_decoder) for _ in range(config.layers))
        self.norm = _norm(config.width)
        for table in self.words, self.positions:
            nn.init.normal_(table.weight, std=0.02)

    def inputs(self, batch: int) -> dict[str, Tensor]:
        return {"input_ids": torch.randint(self.config.vocabulary, (batch, self.config.tokens))}

    def embed(self, ids: Tensor) -> Tensor:
        return self.words(ids) + self.positions.weight[: ids.shape[1]]


class Bert(Transformer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, is_decoder=False)
        self.segments = nn.Embedding(2, config.width)
        nn.init.normal_(self.segments.weight, std=0.02)

    def inputs(self, batch: int) -> dict[str, Tensor]:
        mask = torch.ones(batch, self.config.tokens, dtype=torch.int64)
        mask[1:, -self.config.tokens // 4 :] = 0
        segments = torch.randint(2, mask.shape)
        return super().inputs(batch) | {"attention_mask": mask, "token_type_ids": segments}

    def forward(self, ids: Tensor, mask: Tensor, segments: Tensor) -> Tensor:
        x, keep = self.norm(self.embed(ids) + self.segments(segments)), mask.bool()[:, None, None]
        for layer in self.layers:
            x = layer(x, keep)
        return x.float()


class Gpt2(Transformer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, is_decoder=True)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return functional.linear(self.norm(x), self.words.weight).float()


_SMALL_TRANSFORMER = TransformerConfig(1, 100, 16, width=32, heads=2, tokens=8)

# name -> the class, its published configuration, and a small one
_NETWORKS = {
    "resnet50": (ResNet, ResNetConfig(), ResNetConfig((1, 1), width=8, classes=10, pixels=32)),
    "bert": (Bert, TransformerConfig(12, 28996, 512), _SMALL_TRANSFORMER),
    "distilgpt2": (Gpt2, TransformerConfig(6, 50257, 1024), _SMALL_TRANSFORMER),
}


def build(name: str, small: bool = False) -> nn.Module:
    """In float32. Its `inputs(batch)` gives the arguments of a call, by name and in order."""
    torch.manual_seed(0)
    network, full_config, small_config = _NETWORKS[name]
    return network(small_config if small else full_config).eval().requires_grad_(False)

"""The nets that the benchmarks measure. Each function returns a model and its input."""

import torch
from torch import nn


def _normed(inputs, outputs, size, stride=1):
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        shapes = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        shapes = shapes if bottleneck else [(inputs, width, 3, stride), (width, width, 3)]
        layers = [layer for shape in shapes for layer in (*_normed(*shape), nn.ReLU(inplace=True))]
        self.path = nn.Sequential(*layers[:-1])
        resized = stride > 1 or inputs != self.outputs
        self.shortcut = nn.Sequential(*_normed(inputs, self.outputs, 1, stride)) if resized else None

    def forward(self, x):
        out = self.path(x)
        out += x if self.shortcut is None else self.shortcut(x)
        return out.relu_()


def _resnet(depths, bottleneck, width=64):
    layers, channels = [*_normed(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for index in range(depth):
            layers.append(Block(channels, width << stage, 2 if stage and not index else 1, bottleneck))
            channels = layers[-1].outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def resnet18():
    return _resnet([2, 2, 2, 2], bottleneck=False), torch.randn(8, 3, 224, 224)


def resnet50():
    return _resnet([3, 4, 6, 3], bottleneck=True), torch.randn(64, 3, 224, 224)


def narrow_resnet():
    """The ops of ResNet-18, on tiny tensors."""
    return _resnet([2, 2, 2, 2], bottleneck=False, width=2), torch.randn(2, 3, 32, 32)


def conv():
    down = nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 64, 3, padding=1)
    up = nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 1, 1)
    return nn.Sequential(*down, *up), torch.randn(1, 3, 256, 256)


def transformer():
    layer = nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=128, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), torch.randn(2, 16, 64)


class Decoder(nn.Module):
    """One block of GPT-2."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        inner = 4 * width
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU("tanh"), nn.Linear(inner, width))

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT2(nn.Module):
    """By default, the one with 124M parameters."""

    def __init__(self, words=50257, width=768, blocks=12):
        super().__init__()
        self.wte, self.wpe, self.norm = nn.Embedding(words, width), nn.Embedding(1024, width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Decoder(width) for _ in range(blocks))

    def forward(self, ids, attention_mask=None):
        if attention_mask is None:
            attention_mask = torch.ones_like(ids)
        places = torch.arange(ids.shape[1], device=ids.device)
        mask = (places <= places[:, None]) & attention_mask.bool()[:, None, None] | (places == places[:, None])
        x = self.wte(ids) + self.wpe(places)
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x) @ self.wte.weight.T


def gpt2(batch=4, length=128):
    return GPT2(), torch.randint(50257, (batch, length))


def narrow_gpt2():
    """The ops of GPT-2, on tiny tensors and with fewer blocks."""
    return GPT2(words=64, width=128, blocks=2), torch.randint(64, (2, 8))

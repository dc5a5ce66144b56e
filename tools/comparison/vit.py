"""A vision transformer that reads timm's checkpoints. timm itself would bring in torchvision."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import cached_file

_HEAD_WIDTH = 64


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict(dict(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width)))
        self.mlp = nn.ModuleDict(dict(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width)))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.attn["proj"](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


class PretrainedViT(nn.Module):
    """Gives the features that ``head`` classifies, for pictures of any size."""

    def __init__(self, source: str) -> None:
        super().__init__()
        weights = load_file(str(cached_file(source, "model.safetensors")))
        width, channels, patch, _ = weights["patch_embed.proj.weight"].shape
        self.cls_token, self.pos_embed = (
            nn.Parameter(weights["cls_token"]),
            nn.Parameter(weights["pos_embed"]),
        )
        self.patch_embed = nn.ModuleDict(dict(proj=nn.Conv2d(channels, width, patch, patch)))
        self.blocks = nn.Sequential(*(_Block(width) for name in weights if name.endswith("qkv.weight")))
        self.norm, self.head = nn.LayerNorm(width, 1e-6), nn.Linear(width, len(weights["head.bias"]))
        self.load_state_dict(weights)

    def forward(self, pictures: Tensor) -> Tensor:
        patches = self.patch_embed["proj"](pictures)
        positions = self.pos_embed[:, 1:].mT.unflatten(2, (math.isqrt(self.pos_embed.shape[1] - 1), -1))
        patches = patches + F.interpolate(positions, patches.shape[2:], mode="bicubic", antialias=True)
        first = (self.cls_token + self.pos_embed[:, :1]).expand(len(pictures), -1, -1)
        return self.norm(self.blocks(torch.cat([first, patches.flatten(2).mT], 1))[:, 0])

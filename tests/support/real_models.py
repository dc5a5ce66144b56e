"""Real classes of diffusers, transformers, timm and mmpretrain, and what Muon should make of them."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from unittest import mock

import torch

from mmopt_plugin import CautiousMuon


def _diffusers(name, **settings):
    return lambda: getattr(importlib.import_module("diffusers"), name)(**settings)


def _transformers(task, name, **settings):
    def build():
        library = importlib.import_module("transformers")
        config = library.AutoConfig.for_model(name, **settings)
        return getattr(library, f"AutoModel{task}").from_config(config)

    return build


def _timm(name):
    return lambda: _without_torchvision("timm").create_model(name)


def _mmpretrain(backbone, width):
    head = dict(type="LinearClsHead", num_classes=1000, in_channels=width)
    config = dict(type="ImageClassifier", backbone=backbone, head=head)
    return lambda: _without_torchvision("mmpretrain.models").build_classifier(config)


# How to build each; the heights of Muon's matrices, by how the weights' names end, with none for AdamW; and
# whether the shapes alone tell as much. Those that need the stand-in for torchvision come last.
MODELS = {
    "PixArt": (
        _diffusers("PixArtTransformer2DModel", num_layers=3, caption_channels=4096),
        {"to_q.weight": [1152], "net.0.proj.weight": [4608], "linear_1.weight": [], "linear_2.weight": []}
        | {"scale_shift_table": [], "proj_out.weight": [], "adaln_single.linear.weight": []},
        True,
    ),
    "Sana": (
        _diffusers("SanaTransformer2DModel", num_layers=3),
        {"to_out.0.weight": [2240], "conv_inverted.weight": [5600] * 2, "conv_depth.weight": []}
        | {"linear_2.weight": [], "patch_embed.proj.weight": [], "proj_out.weight": []},
        True,
    ),
    "Flux2": (
        _diffusers("Flux2Transformer2DModel", num_layers=2, num_single_layers=2),
        {"to_qkv_mlp_proj.weight": [6144] * 3 + [18432] * 2, "linear_in.weight": [18432] * 2}
        | {"x_embedder.weight": [], "proj_out.weight": []},
        True,
    ),
    "Mixtral": (
        _transformers("ForCausalLM", "mixtral", num_hidden_layers=2),
        {
            "gate_up_proj": [14336] * 16,
            "down_proj": [4096] * 8,
            "embed_tokens.weight": [],
            "lm_head.weight": [],
        },
        True,
    ),
    "Qwen3-MoE": (
        _transformers("ForCausalLM", "qwen3_moe", num_hidden_layers=2),
        {"gate_up_proj": [768] * 256, "down_proj": [2048] * 128, "k_proj.weight": [256]},
        True,
    ),
    "Phi-3": (
        _transformers("ForCausalLM", "phi3", num_hidden_layers=2, num_key_value_heads=8),
        {"qkv_proj.weight": [3072, 768, 768], "gate_up_proj.weight": [8192] * 2},
        False,
    ),
    "BERT": (
        _transformers("", "bert", num_hidden_layers=2),
        {"query.weight": [768], "_embeddings.weight": [], "pooler.dense.weight": []},
        True,
    ),
    "SegFormer": (
        _transformers("ForSemanticSegmentation", "segformer"),
        {"stages.0.patch_embeddings.proj.weight": [], "classifier.weight": []},
        True,
    ),
    "timm's ViT": (
        _timm("vit_tiny_patch16_224"),
        {
            "qkv.weight": [192] * 3,
            "fc1.weight": [768],
            "pos_embed": [],
            "embed.proj.weight": [],
            "head.weight": [],
        },
        True,
    ),
    "timm's ResNet": (_timm("resnet18"), {"layer2.0.conv1.weight": [128], "fc.weight": []}, True),
    "mmpretrain's ViT": (
        _mmpretrain(dict(type="VisionTransformer", arch="deit-t"), 192),
        {"qkv.weight": [192] * 3, "projection.weight": [], "head.fc.weight": []},
        True,
    ),
    "mmpretrain's ResNet": (
        _mmpretrain(dict(type="ResNet", depth=18), 512),
        {"layer4.1.conv2.weight": [512], "backbone.conv1.weight": [], "head.fc.weight": []},
        True,
    ),
}


class _Torchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets timm and mmpretrain be imported. torchvision does not fit our torch, and these models skip it."""

    def find_spec(self, name, *_):
        is_wanted = name.partition(".")[0] in ("torchvision", "modelindex")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_wanted else None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock() if name.islower() or name == "InterpolationMode" else type(name, (), {})

        module.__getattr__, module.__version__ = attribute, "0.20.0"


def _without_torchvision(name):
    if not any(isinstance(finder, _Torchvision) for finder in sys.meta_path):
        sys.meta_path.append(_Torchvision())
    return importlib.import_module(name)


def routes():
    """The heights of each weight's matrices, as the model gives them and as its ``parameters()`` do."""
    found = {}
    for name, (build, *_) in MODELS.items():
        with torch.device("cpu" if "'s " in name else "meta"):
            model = build()
        routings = (CautiousMuon(params).routing(model) for params in (model, model.parameters()))
        found[name] = [
            {key: tuple(rows for rows, _ in route.matrices) for key, route in each.items()}
            for each in routings
        ]
    return found

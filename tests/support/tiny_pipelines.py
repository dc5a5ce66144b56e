"""Small pipelines of the real diffusers and transformers classes, and a folder of real photographs."""

import string

import diffusers
import torch
import transformers
from PIL import Image
from skimage import data
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TEXT_WIDTH = 32
PHOTOS = {
    "astronaut.JPG": (data.astronaut, "an astronaut"),
    "pets/a cat.png": (data.chelsea, "a cat looks up"),
    "café.webp": (data.coffee, "a cup of coffee on a table"),
    "camera.png": (data.camera, "a man with a camera"),
}


def write_photos(root):
    for name, (load, caption) in PHOTOS.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(load()).reduce(4).save(root / name)
        (root / name).with_suffix(".txt").write_text(caption)
    return root


def _tokenizer(template):
    """One token for each letter."""
    specials = ["<pad>", "</s>", "<unk>", "<s>"]
    vocabulary = {token: index for index, token in enumerate([*specials, *string.ascii_lowercase])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("</s>", 1), ("<s>", 3)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", bos_token="<s>"
    )


def pixart(tokenizer=None, text_encoder=None, **transformer_arguments):
    torch.manual_seed(0)
    t5 = transformers.T5Config(vocab_size=32, d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    text_encoder = text_encoder or transformers.T5EncoderModel(t5).eval()
    sizes = dict(
        num_layers=1, num_attention_heads=3, attention_head_dim=16, cross_attention_dim=48, sample_size=8
    )
    return diffusers.PixArtSigmaPipeline(
        tokenizer=tokenizer or _tokenizer("$A </s>"),
        text_encoder=text_encoder,
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            block_out_channels=(8, 8, 8),
            norm_num_groups=4,
            scaling_factor=0.5,
        ),
        transformer=diffusers.PixArtTransformer2DModel(
            caption_channels=text_encoder.config.d_model, **{**sizes, **transformer_arguments}
        ),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
    )


def sana(**transformer_arguments):
    torch.manual_seed(0)
    gemma = transformers.Gemma2Config(
        vocab_size=32,
        hidden_size=TEXT_WIDTH,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=8,
    )
    blocks = dict(block_types="ResBlock", block_out_channels=(8, 8, 8), layers_per_block=(1, 1, 1))
    blocks["qkv_multiscales"] = ((), (), ())
    sizes = dict(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=16,
        num_cross_attention_heads=2,
        cross_attention_head_dim=16,
        cross_attention_dim=32,
        caption_channels=TEXT_WIDTH,
        sample_size=8,
    )
    return diffusers.SanaPipeline(
        tokenizer=_tokenizer("<s> $A"),
        text_encoder=transformers.Gemma2Model(gemma).eval(),
        vae=diffusers.AutoencoderDC(
            latent_channels=4,
            scaling_factor=0.4,
            **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in blocks.items()},
        ),
        transformer=diffusers.SanaTransformer2DModel(**{**sizes, **transformer_arguments}),
        scheduler=diffusers.DPMSolverMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    )

"""Aspect buckets, flips and alternative captions: what each update gets to see."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import tiny_pipelines
from support.recipes import RECIPES, quick, task_of
from support.training import refusal, train_unfused

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.data.batches import Progress, UpdateBatches, pad_texts
from mmopt_plugin.trainer.data.transforms import bucket_shapes, nearest_bucket

SIZES = [(64, 64)] * 13 + [(128, 32)] * 5 + [(32, 128)]
BUCKETS = {"data.aspect_buckets": True, "data.default_caption": "a"}


def write_noise(root, sizes):
    root.mkdir(parents=True)
    for index, (width, height) in enumerate(sizes):
        pixels = np.random.default_rng(index).integers(0, 256, (height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / f"{index:02}.png")
    return root


def seen(batches, steps):
    """How often each latent comes."""
    latents = (latent for step in steps for batch in batches[step] for latent in batch.latents)
    return Counter(latent.numpy().tobytes() for latent in latents)


@pytest.mark.parametrize(("size", "multiple"), [(1024, 32), (512, 32), (512, 16), (256, 16)])
def test_shapes_keep_the_area_and_crop_little(size, multiple):
    shapes = bucket_shapes(size, multiple)
    assert all(h % multiple == w % multiple == 0 and abs(h * w / size**2 - 1) < 0.1 for h, w in shapes)
    for photo in [(1, 1), (3000, 4000), (6000, 4000), (1080, 1920), (1920, 1080), (1000, 3000)]:
        height, width = nearest_bucket(photo, shapes)
        assert abs(math.log(height / width * photo[1] / photo[0])) < 0.12


def test_no_picture_is_left_out_and_none_is_over_weighted(pipelines, tmp_path):
    root = write_noise(tmp_path / "noise", SIZES)

    def batches(start=Progress(), rank=0, world_size=1, **options):  # noqa: B008
        options = {
            **BUCKETS,
            "max_steps": None,
            "train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            **options,
        }
        config, task = task_of("sana", pipelines["sana"], root, tmp_path, **options)
        return UpdateBatches(task.examples(), config, start, rank, world_size)

    epoch = batches(num_epochs=1)
    assert {name: len(members) for name, members in epoch.examples.buckets.items()} == {
        "32x32": 13,
        "64x16": 5,
        "16x64": 1,
    }
    assert len(epoch) == 4 + 2 + 1 and len(seen(epoch, range(7))) == 19
    many = batches(num_epochs=20)
    assert set(seen(many, range(len(many))).values()) == {20}
    assert all(len({batch.latents.shape for batch in many[step]}) == 1 for step in range(len(many)))

    for rank in range(2):
        half = batches(rank=rank, world_size=2, gradient_accumulation_steps=1)
        for step in (9, 0, 1, 2):
            torch.testing.assert_close(half[step][0], many[step][rank], rtol=0, atol=0)
    rest = batches(many.progress_after(7), num_epochs=20, train_batch_size=1)  # resumed with another batch
    assert set((seen(many, range(7)) + seen(rest, range(7, len(rest)))).values()) == {20}


def test_pixart_alpha_is_told_each_buckets_shape(tmp_path, capsys):
    tiny_pipelines.pixart(use_additional_conditions=True).save_pretrained(tmp_path / "pipeline")
    root, told = write_noise(tmp_path / "noise", SIZES[-2:]), []

    def note(module, _, kwargs, __):
        if type(module).__name__ == "PixArtTransformer2DModel":
            told.append(
                [kwargs["added_cond_kwargs"][key][0].tolist() for key in ("resolution", "aspect_ratio")]
            )

    with torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True):
        result = train_unfused(
            tmp_path / "run", quick(tmp_path / "pipeline", root, **BUCKETS), cfg=RECIPES["pixart"]
        )
    torch.nn.modules.module._global_forward_hooks_with_kwargs.clear()  # torch's handle leaves this behind
    assert sorted(told) == [[[16, 64], [0.25]], [[64, 16], [4.0]]]
    assert result["buckets"] == {"64x16": 1, "16x64": 1} and "64x16: 1" in capsys.readouterr().out


def test_mixed_shapes_are_refused_before_anything_is_encoded(pipelines, tmp_path, capsys):
    root = write_noise(tmp_path / "noise", SIZES[-2:])
    options = quick(pipelines["sana"], root, **{"data.pipeline": [], "data.default_caption": "a"})
    message = refusal(capsys, tmp_path / "run", options, cfg=RECIPES["sana"])
    assert "aspect_buckets" in message and "128x32" in message and "01.png" in message
    assert not (tmp_path / "run").exists()


def test_flips_and_captions_are_drawn_anew_each_epoch(pipelines, tmp_path):
    def examples_of(root, **options):
        config, task = task_of("sana", pipelines["sana"], root, tmp_path, class_dropout_prob=0, **options)
        return config, task.examples()

    root, both_ways = (write_noise(tmp_path / name, [(32, 32)]) for name in ("one", "both"))
    (root / "00.txt").write_text("a cat\n\na small animal\n")
    ImageOps.mirror(Image.open(root / "00.png")).save(both_ways / "01.png")
    (both_ways / "00.txt").write_text("a cat")
    (both_ways / "01.txt").write_text("a small animal")
    options = {"data.random_flip": True, "data.caption_lines": "random", "train_batch_size": 200}
    config, examples = examples_of(root, **options)
    (batch,) = UpdateBatches(examples, config, Progress())[0]

    for latent, text in map(examples_of(both_ways)[1].__getitem__, range(2)):
        assert 70 < sum(torch.allclose(drawn, latent, atol=1e-5) for drawn in batch.latents) < 130
        texts = (drawn[mask.bool()] for drawn, mask in zip(batch.text, batch.text_mask, strict=True))
        assert 70 < sum(torch.equal(drawn, text) for drawn in texts) < 130


def test_kohyas_repeats_need_a_choice_and_spare_held_out_pictures(pipelines, tmp_path):
    root = tmp_path / "kohya"
    for name, side in (("3_sks dog", 32), ("1_dog", 32), ("5_held out", 40)):
        write_noise(root / name, [(side, side)])
    options = {"data.validation_root": root / "5_held out"}
    with pytest.raises(ConfigError, match=r"3_sks dog 3 times.*folder_repeats"):
        task_of("sana", pipelines["sana"], root, tmp_path, **options)[1].examples()
    once = task_of("sana", pipelines["sana"], root, tmp_path, **options, **{"data.folder_repeats": False})[1]
    assert once.examples().buckets == {"32x32": [0, 1]}
    examples = task_of("sana", pipelines["sana"], root, tmp_path, **options, **{"data.folder_repeats": True})[
        1
    ].examples()
    assert (examples.buckets, examples.held_out) == ({"32x32": [0, 1, 1, 1]}, [2])


def test_captions_are_padded_to_few_lengths():
    padded = [pad_texts([torch.ones(length, 2), torch.ones(2, 2)]) for length in range(2, 301)]
    assert {text.shape[1] for text, _ in padded} == {64, 128, 192, 256, 320}
    assert all(torch.equal(text[..., 0], mask.float()) for text, mask in padded)

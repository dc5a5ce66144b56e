"""Makes a run's examples from a folder of captioned images: the split, the repeats and the buckets."""

from __future__ import annotations

import dataclasses
import functools
import unicodedata
import zlib
from collections import defaultdict
from pathlib import Path

from torch import Tensor

from mmopt_plugin.errors import ConfigError, first_few
from mmopt_plugin.log import logger
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.batches import Examples
from mmopt_plugin.trainer.data.feature_cache import FeatureCache
from mmopt_plugin.trainer.data.image_folder import CaptionedImage, scan_image_folder
from mmopt_plugin.trainer.data.other_layouts import kohya_folder
from mmopt_plugin.trainer.data.settings import FolderSettings
from mmopt_plugin.trainer.data.split import Split
from mmopt_plugin.trainer.process.processes import is_first_process
from mmopt_plugin.trainer.tasks.encoding import PictureEncoder, cache_texts, warn_of_cut_captions
from mmopt_plugin.trainer.tasks.history import History
from mmopt_plugin.values.readers import as_bool

DEFAULT_PROMPTS = 4


def encode_folder(
    encoder: PictureEncoder, config: TrainConfig, history: History
) -> tuple[Examples, list[tuple[str, Tensor]]]:
    """Return the examples, most common size first, and the prompts for samples with their features."""
    data, pretrained = encoder.data, encoder.pretrained
    if history.is_resumed:  # it goes on as it began, perhaps under a release that did not ask
        repeated = history.data.get("folder_repeats") if data.folder_repeats is None else data.folder_repeats
        data = dataclasses.replace(data, ignore_masks=True, folder_repeats=as_bool("", repeated or False))
    trained, held_out, split = _split(data, encoder.cache, history)
    if data.pipeline and not (history.is_resumed and history.data.get("pipeline") == data.pipeline):
        encoder.transform.check_is_fixed(trained[0].path)
    repeats = _repeats(trained, data.folder_repeats, counts_epochs=bool(config.num_epochs))
    images = [*trained, *held_out.values()]
    prompts = config.validation_prompts
    if prompts is None:
        prompts = list(dict.fromkeys(image.caption for image in trained))[:DEFAULT_PROMPTS]
    owners: dict[str, object] = dict.fromkeys(prompts, "validation_prompts")
    owners |= {caption: image.path for image in images for caption in image.captions}
    if is_first_process():
        warn_of_cut_captions(pretrained, owners, config.model_max_length)
    latent_keys = encoder.encode([image.path for image in images])
    texts, key_of = cache_texts(pretrained, data, ["", *owners], config.model_max_length)
    keys = [(latent_keys[image.path], [key_of[text] for text in image.captions]) for image in images]

    by_size: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, image in enumerate(trained):
        by_size[encoder.size_of(latent_keys[image.path][0])] += [index] * repeats[index]
    sizes = sorted(by_size, key=lambda size: (-len(by_size[size]), size))
    buckets = {f"{width}x{height}": by_size[height, width] for height, width in sizes}
    names = dict(enumerate(held_out, start=len(trained)))
    examples = Examples(encoder.cache, texts, keys, texts[key_of[""]], buckets, names, _seed_of, split)
    return examples, [(prompt, texts[key_of[prompt]]) for prompt in prompts]


def _seed_of(name: str) -> int:
    return zlib.crc32(unicodedata.normalize("NFC", name).encode(errors="replace"))


def _split(
    data: FolderSettings, cache: FeatureCache, history: History
) -> tuple[list[CaptionedImage], dict[str, CaptionedImage], Split]:
    """Return the pictures to train on, those held out by their names, and the record of both."""
    images = scan_image_folder(data.root, data, is_encoded=cache.has_file)
    named = {image.path.relative_to(data.root).as_posix(): image for image in images}
    marks_of = functools.cache(lambda image: cache.marks_of_file(image.path))
    marks = {name: marks_of(image) for name, image in named.items()}
    earlier = history.split_of(marks, _seed_of, data.root, cache.marks_of_file)
    if (other := data.validation_root) is None:
        chosen = earlier.choose(marks, data.validation_share)
        held_out = {name: image for name, image in named.items() if name in chosen}
    else:
        # Within root, its captions may be in a table further up.
        held_out = _named_within(other, images) or _named_within(
            other, scan_image_folder(other, data, "data.validation_root", cache.has_file)
        )
        # A resumed run may finish, even if an earlier release had it train on a copy of a held-out picture.
        learnt = earlier.trained - earlier.held_out if history.is_resumed else earlier.trained
        if known := [name for name, image in held_out.items() if marks_of(image)[0] in learnt]:
            raise ConfigError(
                f"data.validation_root: the model has already trained on {first_few(known)}, so its loss "
                "there would hide memorising. Hold out only pictures that it has not seen."
            )
    contents = {marks_of(image)[0] for image in held_out.values()}
    paths = {image.path.resolve() for image in held_out.values()}
    left_out = {name: image for name, image in named.items() if marks[name][0] in contents}
    if copies := [name for name, image in left_out.items() if image.path.resolve() not in paths]:
        logger.info("These are copies of held-out pictures, and are not trained on: %s.", first_few(copies))
    if not (trained := [image for name, image in named.items() if name not in left_out]):
        raise ConfigError("data.validation_root holds every picture of data.root: none is left to train.")
    return trained, held_out, earlier.after(map(marks_of, trained), map(marks_of, held_out.values()))


def _repeats(images: list[CaptionedImage], wanted: bool | None, *, counts_epochs: bool) -> list[int]:
    """Return how often each picture comes in an epoch."""
    named = [kohya_folder(image.path)[0] for image in images]
    # Equal repeats change nothing but the length of an epoch.
    if wanted is None and (most := max(named)) > (1 if counts_epochs else min(named)):
        raise ConfigError(
            f"kohya would repeat the pictures in {images[named.index(most)].path.parent} {most} times. Set "
            "data.folder_repeats=True to do the same, or False if the number is only part of the name."
        )
    return named if wanted else [1] * len(images)


def _named_within(folder: Path, images: list[CaptionedImage]) -> dict[str, CaptionedImage]:
    """Name the images in the folder by their paths from there, however links and ``..`` spell it."""
    resolved = functools.cache(Path.resolve)
    return {
        image.path.relative_to(top).as_posix(): image
        for image in images
        if (top := next((above for above in image.path.parents if resolved(above) == resolved(folder)), None))
    }

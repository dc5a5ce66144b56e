"""Decodes an image file to the RGB picture that a viewer would show."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.config.limits import PICTURE_SIDE, PICTURE_SIZE

# Pillow needs a plugin for these. They count as images, so that they are reported rather than passed over.
_NEED_A_PLUGIN = {".heic", ".heif", ".jxl"}
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".tga"),
    *_NEED_A_PLUGIN,
}
# A picture of more pixels than the first is halved in size until it has no more than the second.
_HUGE, _SHRUNK = 64_000_000, 32_000_000
_PIXELS_AT_A_TIME = 250_000
# For each EXIF orientation: whether to mirror the picture, and then its quarter turns to the left.
_TURNS = {2: (True, 0), 3: (False, 2), 4: (True, 2), 5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}
_one_large_picture = threading.Lock()

# Pillow's own limits refuse a 200-megapixel photograph, and a PNG with a megabyte of an editor's history.
Image.MAX_IMAGE_PIXELS = PICTURE_SIZE.most
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # its limit for all text together


def load_image(path: str | Path) -> np.ndarray:
    """Decode a picture to upright ``uint8`` pixels, ``(H, W, 3)``, with transparent parts on white."""
    try:
        with Image.open(path) as image:
            return _upright_rgb(image)
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise ConfigError(f"{path}: {_explain(Path(path), error)}") from error


def fault_of(path: Path) -> str | None:
    """Say why ``load_image`` would fail, if it would. Many threads may call this."""
    try:
        with Image.open(path) as image:
            _check_size(image)
            image.draft(None, (1, 1))  # a JPEG is still read to its end, but decoded at an eighth of its size
            is_large = image.width * image.height > _SHRUNK / 2
            with _one_large_picture if is_large else contextlib.nullcontext():
                _upright_rgb(image)
    except Exception as error:
        return _explain(path, error)
    return None


def _explain(path: Path, error: Exception) -> str:
    if isinstance(error, ConfigError):
        return str(error)
    if isinstance(error, (Image.DecompressionBombError, Image.DecompressionBombWarning)):
        return str(PICTURE_SIZE.error())
    if not isinstance(error, UnidentifiedImageError):
        return f"cannot be read ({str(error) or type(error).__name__})"
    if path.suffix.lower() in _NEED_A_PLUGIN:
        return f"Pillow cannot read {path.suffix} files; convert it to JPEG or PNG"
    return "is empty" if path.stat().st_size == 0 else "is corrupt, or not an image"


def _check_size(image: Image.Image) -> None:
    PICTURE_SIZE.check(image.width * image.height)
    PICTURE_SIDE.check(max(image.size))


def _upright_rgb(image: Image.Image) -> np.ndarray:
    """Convert a strip at a time, so that only the file's own pixels and the result are ever whole."""
    _check_size(image)
    factor = 1
    if image.width * image.height > _HUGE:
        factor = _shrinking_factor(image)
        image.draft(None, (max(image.width // factor, 1), max(image.height // factor, 1)))  # a JPEG shrinks
        factor = _shrinking_factor(image)
    image.load()
    pixels = np.empty((-(-image.height // factor), -(-image.width // factor), 3), np.uint8)
    white, top = _white_of(image), 0
    for strip in _strips(image, factor):
        rows = np.asarray(_to_rgb(strip, white).reduce(factor))
        pixels[top : top + len(rows)] = rows
        top += len(rows)
    is_mirrored, turns = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1), (False, 0))
    image.close()  # frees its pixels, before the turned copy is made
    return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if is_mirrored else pixels, turns))


def _strips(image: Image.Image, factor: int = 1) -> Iterator[Image.Image]:
    """Cut the picture into strips of a height that ``factor`` divides."""
    rows = max(_PIXELS_AT_A_TIME // (image.width * factor), 1) * factor
    for top in range(0, image.height, rows):
        yield image.crop((0, top, image.width, min(top + rows, image.height)))


def _shrinking_factor(image: Image.Image) -> int:
    return next(2**n for n in itertools.count() if image.width * image.height <= _SHRUNK * 4**n)


def _white_of(image: Image.Image) -> float:
    """Return white's value in a picture of more than 8 bits. Floating point has no fixed range."""
    if image.mode != "F":
        return 65535.0
    brightest = max(np.fmax.reduce(np.asarray(strip), axis=None, initial=0) for strip in _strips(image))
    return next((limit for limit in (1.0, 255.0) if brightest <= limit), 65535.0)


def _to_rgb(image: Image.Image, white: float) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image, white)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = _to_srgb(profile, "CMYK", "RGB").apply(image)
    elif image.mode in ("RGB", "RGBA") and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # a viewer takes a broken profile for sRGB too
            _to_srgb(profile, image.mode, image.mode).apply_in_place(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")


@functools.lru_cache(maxsize=1)  # for all strips of a picture
def _to_srgb(profile: bytes, mode: str, new_mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, new_mode)


def _to_8_bits(image: Image.Image, white: float) -> Image.Image:
    """Scale a deep grey picture to 8 bits. Pillow's conversion clips at 255, which turns it white."""
    values = np.asarray(image, dtype=np.float64)
    grey = np.nan_to_num(values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)

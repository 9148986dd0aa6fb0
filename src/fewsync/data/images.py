"""Decodes image files of any size and mode into one array."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.cache import Decoded, cached, with_progress
from fewsync.data.encoder import Arrays
from fewsync.data.files import File, check_memory, reading
from fewsync.data.raw import Images
from fewsync.data.splits import Indices

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
"""Width and height."""

MAX_SIDE = 64
# Pixels that never reach this level are not on the scale of 0 to 255. The digits data set, for
# example, goes from 0 to 16.
HALF_BRIGHT = 128
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
# Pillow supports more formats, but some are unsafe: EPS is a program that it runs in Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SIZE_SAMPLE = 100


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


def decode_images(
    images: Images, train: Indices, test: Indices, known: Arrays | None = None
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Returns the training and the test images as NCHW arrays of uint8.

    If `known` is given, the images get its shape. Otherwise they get one channel if every file is
    grey, and three if not.
    """
    chosen = [images.files[row] for row in np.concatenate([train, test])]
    if known is None:
        size, channels = images.size or _usual_size(chosen[: len(train)]), None
    else:
        size, channels = size_and_channels(known)
    check_memory((len(chosen), 3, *size), item_bytes=1 if images.stay_bytes else 4)

    def decode() -> Decoded:
        pixels, any_colour = pixels_of(chosen, size, grey=channels == 1)
        return {"pixels": pixels if any_colour or channels == 3 else pixels[:, :1].copy()}

    pixels = cached(f"pictures {size} {channels} {images.cache_key}", chosen, decode)["pixels"]
    return pixels[: len(train)], pixels[len(train) :]


def size_and_channels(known: Arrays) -> tuple[Size, int]:
    """Returns the image size and channel count for a model with the input encoding `known`."""
    has_image_shape = len(known.shape) == 3 and known.shape[0] in (1, 3)
    if (known.brightest or 0) < HALF_BRIGHT or not has_image_shape:
        raise InputError(
            "The model was not trained on pictures with levels from 0 to 255. Give arrays like "
            f"its training examples, each of shape {known.shape}."
        )
    channels, height, width = known.shape
    return (width, height), channels


def pixels_of(
    files: Sequence[File], size: Size, grey: bool = False
) -> tuple[NDArray[np.uint8], bool]:
    """Returns the images as an NCHW array with three channels, and whether any is in colour."""
    from PIL.Image import Resampling

    check_memory((len(files), 3, *size), item_bytes=1)
    pixels, any_colour = np.empty((len(files), 3, size[1], size[0]), np.uint8), False
    for row, file in enumerate(with_progress(files, "Decoding pictures")):
        image = _opened(file, size).resize(size, Resampling.BICUBIC)
        image = image.convert("L") if grey else image
        any_colour |= image.mode == "RGB"
        pixels[row] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return pixels, any_colour


def _usual_size(files: Sequence[File]) -> Size:
    """Returns the commonest size in an even sample of the images, after shrinking to `MAX_SIDE`."""

    def shrunk(width: int, height: int) -> Size:
        scale = min(1, MAX_SIDE / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))

    sample = files[:: max(1, len(files) // _SIZE_SAMPLE)]
    sizes = Counter(shrunk(*_opened(file, (MAX_SIDE, MAX_SIDE)).size) for file in sample)
    return sizes.most_common(1)[0][0]


def _opened(file: File, needed: Size) -> "Image":
    """Opens an image upright, in mode L or RGB. A JPEG may be reduced towards the `needed` size."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with reading(file.path):
        try:
            image = Image.open(io.BytesIO(file.read()), formats=_FORMATS)
            # A large JPEG decodes many times faster at a fraction of its size.
            image.draft(None, (2 * max(needed), 2 * max(needed)))
            ImageOps.exif_transpose(image, in_place=True)
            return _plain(image)
        except UnidentifiedImageError:
            raise InputError(f"it is not a picture in any of {', '.join(_FORMATS)}") from None
        except Exception as error:  # A damaged image can raise nearly any error.
            raise InputError(str(error).rstrip(".")) from error


def _plain(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        levels = np.asarray(image)
        if levels.dtype.kind == "f" or levels.min() < 0 or levels.max() >= 2**16:
            raise InputError("its pixels are not of 8 or 16 bits; save such images in an NPZ file")
        return Image.fromarray((levels >> 8).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)

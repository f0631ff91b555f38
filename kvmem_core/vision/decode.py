"""From an image file's bytes to upright RGB pixels, as a viewer would show them."""

import io
import math

import numpy as np
from PIL import Image, ImageOps

from kvmem_core import limits
from kvmem_core.errors import InvalidRequestError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_WORKING_PIXELS = 4096 * 4096  # no model takes more, and a processor's copies would be large
_TOO_LARGE = (
    f"the limits are {limits.MAX_IMAGE_PIXELS // 10**6} megapixels and "
    f"{limits.MAX_IMAGE_SIDE} pixels a side"
)


def decode(data: bytes) -> Image.Image:
    """Return the first frame. An InvalidRequestError's message follows the image's name."""
    if not data:
        raise InvalidRequestError("is empty")
    if data.startswith(b"%PDF"):
        raise InvalidRequestError("is a PDF; send its pages as images")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)  # this reads only the header
        width, height = image.size
        if width * height > limits.MAX_IMAGE_PIXELS or max(image.size) > limits.MAX_IMAGE_SIDE:
            raise InvalidRequestError(f"is too large, at {width} x {height}; {_TOO_LARGE}")
        ImageOps.exif_transpose(image, in_place=True)
        shown = _as_rgb(image)
    except InvalidRequestError:
        raise
    except Image.UnidentifiedImageError:
        raise InvalidRequestError("is damaged, or is not a PNG, JPEG, WebP or GIF") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidRequestError(f"is too large; {_TOO_LARGE}") from None
    except Exception as error:  # noqa: BLE001  Pillow's readers raise anything
        raise InvalidRequestError(f"is damaged: {str(error)[:100]}") from None
    return shown.reduce(math.ceil(math.sqrt(width * height / _WORKING_PIXELS)))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")

"""Decodes an ordinary image to what a person would see, and encodes those that are made."""

import io
import warnings

from PIL import Image, ImageOps

from tokenmill.errors import InvalidRequestError

# Others are rare, and one of them would start Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# As in JPEG. Scaling takes tens of bytes for each pixel of a side.
_MAX_SIDE_PIXELS = 65_535

# Our own limit stands in for it.
Image.MAX_IMAGE_PIXELS = None
warnings.filterwarnings("ignore", module=r"PIL\.")


def check_pixels(width: int, height: int, max_pixels: int, field: str) -> None:
    if width * height > max_pixels:
        reason = f"has {width:,} x {height:,} pixels, but the limit is {max_pixels:,} in all (--max-image-pixels)"
        raise InvalidRequestError(reason, field, "media_too_large")
    if max(width, height) > _MAX_SIDE_PIXELS:
        reason = f"has {width:,} x {height:,} pixels, but a side may have at most {_MAX_SIDE_PIXELS:,}"
        raise InvalidRequestError(reason, field, "media_too_large")


def decode(data: bytes, field: str, max_pixels: int) -> Image.Image:
    """In RGB, upright, and on white where it is transparent."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixels(*image.size, max_pixels, field)
        image.load()
    except (InvalidRequestError, MemoryError):
        raise
    except Exception:  # Each of Pillow's readers has errors of its own.
        reason = "is damaged, or is not a PNG, JPEG, WebP, GIF or BMP image"
        raise InvalidRequestError(reason, field, "invalid_media") from None
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Viewers also show an image whose notes are broken.
        image.info.clear()
    if image.mode.startswith("I"):
        # Converting would clip 16 bits, not scale them.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        front = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(front, mask=front)
    if image.mode == "RGB":
        return image
    return image.convert("RGB")


def encode(pixels: bytes, width: int, height: int, form: str, quality: int) -> bytes:
    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), pixels).save(file, form, quality=quality)
    return file.getvalue()


def tiles(image: Image.Image, sizes: list[tuple[int, int]], tile_size: tuple[int, int], resample: int) -> list[bytes]:
    """Scaled to each size in turn, and cut row by row. If there are several, the whole image follows as one more."""
    for size in sizes:
        image = image.resize(size, resample)
    width, height = tile_size
    corners = [(left, top) for top in range(0, image.height, height) for left in range(0, image.width, width)]
    pieces = [image.crop((left, top, left + width, top + height)) for left, top in corners]
    if len(pieces) > 1:
        pieces.append(image.resize(tile_size, resample))
    return [piece.tobytes() for piece in pieces]

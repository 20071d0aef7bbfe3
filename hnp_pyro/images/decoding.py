"""An image file as the upright RGB picture that a viewer shows.

Pillow decodes, as in torchvision's `ImageFolder`: `torchvision.io`'s own decoders are deprecated.
"""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

# By EXIF orientation. `ImageOps.exif_transpose` also writes every other tag again, and fails on a camera's odd ones.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: Path, least_size: int) -> Image.Image:
    """A large JPEG is decoded at a fraction of its size, but with no side under `least_size`."""
    with Image.open(path) as file:
        file.draft("RGB", (least_size, least_size))
        file.load()  # which turns a TIFF upright itself
        turn = UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
        image = file.copy() if turn is None else file.transpose(turn)
    if image.mode.startswith(("I", "F")):  # 16-bit or floating-point grey, which `convert` would clip
        pixels = np.nan_to_num(np.asarray(image, np.float32))
        # A 12-bit camera fills only part of its file's range, so the brightest pixel is taken as white.
        image = Image.fromarray((255 * pixels.clip(0) / max(pixels.max(), 1e-30)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

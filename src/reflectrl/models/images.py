"""Several frames as one picture, for a model that has time for only one."""

import io
import math
from collections.abc import Sequence

from PIL import Image, ImageOps

GAP = 4


def tile(images: Sequence[bytes], side: int) -> Image.Image:
    """A square picture of the frames in reading order, each keeping its shape."""
    columns = math.ceil(math.sqrt(len(images)))
    cell = side // columns
    inner = max(cell - GAP, 1) if columns > 1 else cell
    sheet = Image.new("RGB", (side, side), "white")
    for index, content in enumerate(images):
        frame = ImageOps.contain(Image.open(io.BytesIO(content)).convert("RGB"), (inner, inner))
        sheet.paste(frame, (index % columns * cell, index // columns * cell))
    return sheet

"""Small pictures for pages and model files."""

import base64
import io

from PIL import Image

PAGE_SIDE = 420
_LARGEST_KEPT_EXACT = 32  # JPEG would smear so few pixels


def encoded(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG" if max(image.size) <= _LARGEST_KEPT_EXACT else "JPEG")
    return buffer.getvalue()


def data_uri(content: bytes) -> str:
    kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"

"""A picture in a message. It stays the bytes that were given, until its pixels are needed."""

import base64
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from tenuto.core.errors import SettingsError
from tenuto.core.files import expand

if TYPE_CHECKING:
    import PIL.Image

Size: TypeAlias = tuple[int, int]  # width and height

MAX_IMAGES = 256  # in a conversation
MAX_PIXELS = 80 * 10**6
MAX_TOTAL_PIXELS = 10**9
MAX_FILE_BYTES = 2**27

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_ORIENTATION = 0x0112  # EXIF's tag, whose values from 5 on swap the sides


@dataclass(frozen=True, slots=True)
class Image:
    data: bytes = field(repr=False)
    at: int = 0  # how many characters of its message come before it

    @classmethod
    def of(cls, given: Any, at: int = 0, *, opens_files: bool = False) -> "Image":
        """From bytes, base64, a data URL or a Pillow image, and with `opens_files`, a path."""
        if isinstance(given, Image):
            return given
        if isinstance(given, bytes | bytearray | memoryview):
            return cls(bytes(given), at)
        if hasattr(given, "getexif"):
            return cls(_as_png(given), at)
        if isinstance(given, str) and (data := _inline(given)):
            return cls(data, at)
        if isinstance(given, str) and "://" in given[:20]:
            raise SettingsError("Tenuto fetches no image from a URL. Send its data, in base64.")
        if opens_files and isinstance(given, str | os.PathLike):
            return cls(_read(given), at)
        raise SettingsError(f"An image must be its data, in base64, not {given!r:.40}.")

    @property
    def url(self) -> str:
        kind = _media_type(self.data) or "application/octet-stream"
        return f"data:{kind};base64,{base64.b64encode(self.data).decode()}"

    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    def size(self) -> Size:
        """When it is upright. Raises unless all of it can be read."""
        with self._opened() as picture:
            width, height = picture.size
            picture.draft(None, (1, 1))
            picture.load()
            is_turned = picture.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        return (height, width) if is_turned else (width, height)

    def pixels(self, size: Size) -> bytes:
        """Upright, in RGB, on white where it is transparent. An animation gives its first frame."""
        from PIL.Image import Resampling
        from PIL.ImageOps import exif_transpose

        with self._opened() as picture:
            picture.draft(None, (max(size),) * 2)
            return _in_rgb(exif_transpose(picture)).resize(size, Resampling.LANCZOS).tobytes()

    @contextmanager
    def _opened(self) -> Iterator["PIL.Image.Image"]:
        import PIL.Image

        too_large = f"An image has over {MAX_PIXELS // 10**6} million pixels. Scale it down."
        try:
            with PIL.Image.open(io.BytesIO(self.data), formats=_FORMATS) as picture:
                if picture.width * picture.height > MAX_PIXELS:
                    raise SettingsError(too_large)
                yield picture
        except SettingsError:
            raise
        except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
            raise SettingsError(too_large) from None
        except Exception as error:  # Pillow's decoders raise many kinds
            if _media_type(self.data):
                raise SettingsError("An image is cut off or damaged. Save it again.") from error
            raise SettingsError(
                "An image is not a JPEG, PNG, WebP or GIF. Convert it to one of those."
            ) from error


def check_amount(images: Sequence[Image]) -> None:
    """Reads only their headers."""
    if len(images) > MAX_IMAGES:
        raise SettingsError(f"The conversation has over {MAX_IMAGES} images. Send fewer.")
    pixels = 0
    for image in images:
        with image._opened() as picture:
            pixels += picture.width * picture.height
    if pixels > MAX_TOTAL_PIXELS:
        raise SettingsError("The images have over a billion pixels in all. Scale them down.")


def _media_type(data: bytes) -> str | None:
    starts = {b"\xff\xd8\xff": "jpeg", b"\x89PNG": "png", b"GIF8": "gif"}
    kind = next((kind for start, kind in starts.items() if data.startswith(start)), None)
    return "image/webp" if data[8:12] == b"WEBP" else kind and f"image/{kind}"


def _inline(text: str) -> bytes | None:
    """A short path may happen to be base64 too, but not that of an image."""
    is_url = text.startswith("data:")
    encoded = "".join((text.partition(",")[2] if is_url else text).split())
    with suppress(ValueError):
        data = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        return data if is_url or len(text) > 4096 or _media_type(data) else None
    return None


def _read(given: "str | os.PathLike[str]") -> bytes:
    try:
        if not (path := expand(given)).is_file():
            raise SettingsError(f"There is no image file {str(given)!r:.200}. Check the path.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"{path} is too large for an image. Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise SettingsError(f"Cannot read {str(given)!r:.200}: {error.strerror}.") from error


def _as_png(picture: "PIL.Image.Image") -> bytes:
    from PIL.ImageOps import exif_transpose

    _in_rgb(exif_transpose(picture)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _in_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image

    if picture.mode.startswith("I"):  # 16 bits of grey, which `convert` would cut off at 255
        picture = picture.convert("I").point(lambda value: value / 257)
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")

"""Pictures as people have them."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image as Pillow

from support.sighted import picture, saved
from tenuto.core.errors import SettingsError
from tenuto.core.images import MAX_IMAGES, Image, check_amount
from tenuto.core.messages import parse_messages

CLEAN = picture()
PNG = saved(CLEAN)
TEXT = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{TEXT}"


def seen(given):
    image = Image.of(given)
    width, height = image.size()
    return np.frombuffer(image.pixels((width, height)), np.uint8).reshape(height, width, 3)


def distance(given, expected):
    return np.abs(seen(given).astype(int) - np.asarray(expected.convert("RGB"))).mean()


def claiming(width, height):
    """A small PNG whose header says otherwise."""
    chunk = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("PNG", "RGB", {}),
        ("PNG", "RGBA", {}),
        ("JPEG", "RGB", {"progressive": True, "quality": 95}),
        ("JPEG", "CMYK", {"quality": 95}),
        ("MPO", "RGB", {"save_all": True, "append_images": [picture(seed=1)], "quality": 95}),
        ("WEBP", "RGB", {"quality": 95}),
        ("GIF", "RGB", {"save_all": True, "append_images": [picture(seed=1)]}),
    ],
)
def test_each_format_gives_the_same_pixels(kind, mode, options):
    assert distance(saved(CLEAN.convert(mode), kind, **options), CLEAN) < 8


def test_grey_of_8_and_of_16_bits():
    grey = CLEAN.convert("L")
    deep = Pillow.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert distance(saved(grey), grey) == 0
    assert distance(saved(deep), grey) < 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    exif = Pillow.Exif()
    exif[0x0112] = 6
    assert distance(saved(CLEAN.rotate(90, expand=True), kind, exif=exif), CLEAN) < 6


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP"])
def test_black_ink_on_nothing_is_black_on_white(kind):
    ink = Pillow.new("RGBA", (40, 40))
    ink.paste("black", (0, 0, 20, 40))
    pixels = seen(saved(ink, kind, lossless=True))
    assert (pixels[:, :20].max(), pixels[:, 20:].min()) == (0, 255)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "image_url", "image_url": URL},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": TEXT}},
        {"type": "image", "base64": base64.encodebytes(PNG).decode(), "mime_type": "image/png"},
        {"type": "image", "image": PNG},
    ],
)
def test_each_way_to_send_one_keeps_its_place(part):
    [message] = parse_messages([{"role": "user", "content": ["a", part, "b"]}])
    assert list(message.parts()) == ["a", Image(PNG, 1), "b"]
    assert parse_messages([message.as_dict()]) == (message,)


def test_only_the_library_opens_a_path(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    messages = [{"role": "user", "content": "", "images": [str(path)]}]
    assert parse_messages(messages, opens_files=True)[0].images == (Image(PNG),)
    with pytest.raises(SettingsError, match="base64"):
        parse_messages(messages)
    result = messages[0] | {"role": "tool"}
    assert parse_messages([result], opens_files=True)[0].images == ()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (PNG[:-200], "cut off"),
        (saved(CLEAN, "JPEG")[:-200], "cut off"),
        (saved(CLEAN, "TIFF"), "Convert it"),
        (b"", "Convert it"),
        (claiming(10_000, 8_001), "Scale it down"),
        (claiming(100_000, 100_000), "Scale it down"),
        ("https://example.invalid/a.png", "fetches no image"),
        (7, "base64"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_one_is_named(given, words):
    with pytest.raises(SettingsError, match=words):
        Image.of(given).size()


def test_too_many_are_refused_by_their_headers():
    check_amount([Image(PNG)] * MAX_IMAGES)
    with pytest.raises(SettingsError, match="Send fewer"):
        check_amount([Image(PNG)] * (MAX_IMAGES + 1))
    with pytest.raises(SettingsError, match="billion"):
        check_amount([Image(claiming(8000, 8000))] * 16)

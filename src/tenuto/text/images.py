"""Takes images through a chat template.

Each becomes a tag in its message's text: digits, which no template changes. Once the text is
rendered, the image's tokens take the tag's place.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

from tenuto.core.errors import TemplateError, UnsupportedModelError
from tenuto.core.images import Image
from tenuto.core.messages import UNSEEN, Conversation, Message
from tenuto.text.template import Template

ImageTokens: TypeAlias = Callable[[Image], list[int]]

_BEFORE, _AFTER = "73928104655", "20958713346"


class ImageTags:
    """For one conversation. Without `tokens_of`, the model cannot see."""

    def __init__(self, messages: Conversation, tokens_of: ImageTokens | None) -> None:
        self._tokens_of = tokens_of
        images = {image.data: image for message in messages for image in message.images}
        self._tags = {data: _tag(image) for data, image in images.items()} if tokens_of else {}
        self._images = {tag: images[data] for data, tag in self._tags.items()}
        self._any = re.compile(f"({'|'.join(self._images) or '(?!)'})")
        if not tokens_of and any(m.images and m.role != "tool" for m in messages):
            raise UnsupportedModelError(
                "This model cannot see images, since it has no projector. Choose one that can, "
                "such as HuggingFaceTB/SmolVLM-256M-Instruct. If it should have one, pull it "
                "again, or give its mmproj file as --projector."
            )

    def put_in(self, message: Message) -> Message:
        """A tool's result must not end the conversation, so a note stands for what is not seen."""
        if not message.images:
            return message
        if self._tokens_of:
            parts = (p if isinstance(p, str) else self._tags[p.data] for p in message.parts())
            return replace(message, content="".join(parts), images=())
        notes = (part if isinstance(part, str) else UNSEEN for part in message.parts())
        return replace(message, content="\n".join(notes), images=())

    def found_in(self, text: str) -> list[str]:
        return self._any.findall(text)

    def encode(self, text: str, tagged: str, encode: Callable[[str, str], list[int]]) -> list[int]:
        """`encode` is for the stretches between the images."""
        tokens: list[int] = []
        for piece, tagged_piece in zip(*map(self._any.split, (text, tagged)), strict=True):
            image, tokens_of = self._images.get(piece), self._tokens_of
            tokens += tokens_of(image) if image and tokens_of else encode(piece, tagged_piece)
        return tokens

    def as_parts(self, text: str) -> Iterator[dict[str, str]]:
        """Each tag follows an image part, for which the template writes its `image_mark`."""
        first, *rest = self._any.split(text)
        if first or not rest:
            yield {"type": "text", "text": first}
        for tag, after in zip(rest[::2], rest[1::2], strict=True):
            yield from ({"type": "image"}, {"type": "text", "text": tag + after})

    def without_marks(self, text: str, mark: str) -> str | None:
        """None if the template has moved one."""
        if not all(mark + tag in text for tag in self.found_in(text)):
            return None
        return re.sub(f"{re.escape(mark)}(?={self._any.pattern})", "", text)


@lru_cache(maxsize=64)
def image_mark(template: Template) -> str | None:
    """What it writes for an image. None unless it takes a message's content as a list of parts."""
    parts = [{"type": "text", "text": _BEFORE}, {"type": "image"}, {"type": "text", "text": _AFTER}]
    variables: dict[str, Any] = {"messages": [{"role": "user", "content": parts}]}
    with suppress(TemplateError):
        text = template.render(variables | {"bos_token": "", "eos_token": ""})
        found = re.search(f"{_BEFORE}(.*){_AFTER}", text, re.DOTALL)
        return found[1] if found and "type" not in found[1] else None
    return None


def _tag(image: Image) -> str:
    return f"{int.from_bytes(image.digest()[:12]):029}"

"""Asks a template for thinking or for none, and finds where in it a prompt leaves the model."""

from dataclasses import dataclass
from typing import Any

from tenuto.core import checks
from tenuto.core.errors import SettingsError
from tenuto.core.sequence import Thinking
from tenuto.text.capabilities import thinking_tags

EFFORTS = ("low", "medium", "high", "max")


@dataclass(frozen=True, slots=True)
class Think:
    """What a request wants of a template that has `tags`. None leaves it to the model."""

    wanted: bool | str | None
    tags: tuple[str, str] | None

    @classmethod
    def parse(cls, wanted: object, source: str) -> "Think":
        if not (wanted is None or isinstance(wanted, bool | str)) or (
            isinstance(wanted, str) and wanted not in EFFORTS
        ):
            raise checks.invalid("think", wanted, f"true, false or one of {', '.join(EFFORTS)}")
        tags = thinking_tags(source)
        if wanted and not tags:
            raise SettingsError(
                "think cannot be used: this model does not support thinking, since its chat "
                "template has no thinking tags that Tenuto reads. Leave it out, or set it to false."
            )
        return cls(wanted, tags)

    @property
    def variables(self) -> dict[str, Any]:
        if self.wanted is None:
            return {}
        effort = {"reasoning_effort": self.wanted} if isinstance(self.wanted, str) else {}
        return dict.fromkeys(("enable_thinking", "thinking"), bool(self.wanted)) | effort

    def closing(self, prompt: str) -> str:
        """What ends the thinking that a template opens although none is wanted."""
        if self.wanted is False and self.tags and prompt.rstrip().endswith(self.tags[0]):
            return f"\n{self.tags[1]}\n\n"
        return ""

    def lasting(self, content: str) -> str:
        """What is left of a message when the template has dropped the thinking in it."""
        return content.rpartition(self.tags[1])[2] if self.tags else content

    def after(self, prompt: str, prefill: str) -> tuple[Thinking | None, str]:
        """The thinking that may follow `prompt`, and how much of the answer `prefill` holds."""
        if not self.tags:
            return None, prefill
        start, end = self.tags
        if end in prefill:
            return None, prefill.partition(end)[2]
        if prefill.lstrip().startswith(start) or prompt.rstrip().endswith(start):
            return Thinking(start, end, begun=True), ""
        if prefill.strip() or prompt.rstrip().endswith(end):
            return None, prefill
        return Thinking(start, end, begun=False), ""

"""The ways in which models write tool calls. Most are a `Frame`, and the others have a file."""

from functools import lru_cache

from tenuto.text.dialects.arguments import Arguments
from tenuto.text.dialects.dialect import Call, Dialect
from tenuto.text.dialects.framed import Frame, Framed
from tenuto.text.dialects.granite import Granite
from tenuto.text.dialects.harmony import Harmony
from tenuto.text.dialects.hermes import Hermes
from tenuto.text.dialects.llama3 import Llama3
from tenuto.text.dialects.mistral import Mistral, MistralList
from tenuto.text.dialects.pattern import KEY, NAME

__all__ = ["DIALECTS", "Call", "Dialect", "dialect_named"]

_PARAMETER = (f"\n<parameter={KEY}>\n", "\n</parameter>")
_QWEN_CODER = Frame(
    f"<tool_call>\n<function={NAME}>",
    "\n</function>\n</tool_call>",
    "\n",
    arguments=Arguments(*_PARAMETER, *_PARAMETER),
)
_LFM = Frame(
    *(f"{NAME}(", ")", ", ", "<|tool_call_start|>[", "]<|tool_call_end|>"),
    arguments=Arguments(f"{KEY}='", "'", f"{KEY}=", "", ", ", escapes=True),
)

# Saved generations refer to these names.
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        *(Hermes(), Mistral(), MistralList(), Llama3(), Granite(), Harmony()),
        *(Framed(_QWEN_CODER, "qwen-coder"), Framed(_LFM, "lfm")),
    )
}


@lru_cache(maxsize=64)
def dialect_named(name: str) -> Dialect:
    """One that was learnt from a template has its frame for a name. Raises if it is neither."""
    return DIALECTS.get(name) or Framed(Frame.from_text(name))

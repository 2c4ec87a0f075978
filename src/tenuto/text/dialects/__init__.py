"""The ways in which models write tool calls, one to a file."""

from tenuto.text.dialects.dialect import Call, Dialect
from tenuto.text.dialects.granite import Granite
from tenuto.text.dialects.hermes import Hermes
from tenuto.text.dialects.llama3 import Llama3
from tenuto.text.dialects.mistral import Mistral, MistralList
from tenuto.text.dialects.qwen_coder import QwenCoder

__all__ = ["DIALECTS", "Call", "Dialect"]

# A template has the first whose clues it holds. Saved generations refer to these names.
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (QwenCoder(), Granite(), Hermes(), Mistral(), MistralList(), Llama3())
}

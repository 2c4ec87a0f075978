"""The prompt with which a model for code writes what lies between a prefix and a suffix."""

from collections.abc import Mapping

from tenuto.core.errors import ContextOverflowError, SettingsError
from tenuto.core.messages import valid_text
from tenuto.core.vocabulary import InfillTokens, Vocabulary
from tenuto.text.prompt import Prompt, SizeCheck


def infill_prompt(
    prefix: str,
    suffix: str,
    files: Mapping[str, str],
    vocabulary: Vocabulary,
    own: InfillTokens,
    context: int,
) -> Prompt:
    """`files` are others that may help, by name. Markers in any of the texts stay text."""
    texts = [prefix, suffix, *files, *files.values()] if isinstance(files, Mapping) else []
    if not (texts and all(isinstance(text, str) for text in texts)):
        raise SettingsError("suffix needs a prompt of text, and files a dict of names and texts.")
    SizeCheck(vocabulary, context).check(texts)

    def after(token: int | None, text: str) -> list[int]:
        rest = vocabulary.encode_continuation(valid_text(text))
        return rest if token is None else [token, *rest]

    tokens = [vocabulary.bos] if vocabulary.wants_bos and vocabulary.bos is not None else []
    if files and own.repository is not None and own.file is not None:
        tokens += after(own.repository, "project\n")
    for name, text in files.items():
        tokens += after(own.file, f"{name}\n{text}\n")
    if files and own.file is not None:
        tokens += after(own.file, "current\n")

    markers, before = vocabulary.markers, vocabulary.encode(valid_text(prefix), markers=False)
    if "[SUFFIX]" in markers and "[PREFIX]" in markers:  # Codestral reads the suffix first
        tokens += [*after(markers["[SUFFIX]"], suffix), markers["[PREFIX]"], *before]
        lasting = len(tokens)
    elif own.prefix is None or own.suffix is None or own.middle is None:
        raise SettingsError(
            "suffix cannot be used: this model was not trained to fill in the middle. "
            "Choose one that was, such as qwen2.5-coder:1.5b-base."
        )
    else:
        lasting = len(tokens := [*tokens, own.prefix, *before])
        tokens += [*after(own.suffix, suffix), own.middle]
    if len(tokens) >= context:
        raise ContextOverflowError(len(tokens), context)
    return Prompt(tuple(tokens), (), lasting_tokens=lasting)

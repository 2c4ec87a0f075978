"""Which tokens a Sequence's grammar allows next. Any decoder can ask.

Like KV cells, a matcher is only a cache of the tokens: it is moved to whatever answer it is asked
about, so drafts that were rejected and rounds that were dropped leave no trace.
"""

import re
import threading
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tenuto.errors import EngineError, SettingsError
from tenuto.sequence import Sequence

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Vocabulary(Protocol):
    """What decoders need of a tokenizer."""

    @property
    def size(self) -> int: ...

    @property
    def end_tokens(self) -> Collection[int]: ...

    @property
    def markers(self) -> Mapping[str, int]: ...

    def piece(self, token: int) -> bytes: ...

    def encode_continuation(self, text: str) -> list[int]: ...


class Mask:
    """One Sequence's grammar. One thread at a time may use it."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._answer: list[int] = []

    def allowed(self, answer: list[int]) -> NDArray[np.bool_]:
        """For each token, whether it may follow `answer`."""
        self._move_to(answer)
        bias = self._matcher.compute_logit_bias()
        self._check()
        return np.frombuffer(bias, np.uint8).astype(np.bool_)

    def is_complete(self, answer: list[int]) -> bool:
        """Whether nothing can follow `answer`."""
        self._move_to(answer)
        return self._matcher.is_stopped()

    def _move_to(self, answer: list[int]) -> None:
        kept = min(len(answer), len(self._answer))
        while answer[:kept] != self._answer[:kept]:
            kept -= 1
        if kept < len(self._answer):
            self._matcher.rollback(len(self._answer) - kept)
        if kept < len(answer):
            self._matcher.consume_tokens(answer[kept:])
        self._answer = answer.copy()
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = _problem(self._matcher.get_error())
            raise EngineError(f"The answer cannot go on by its schema: {problem}. Simplify that.")


class Grammars:
    """The masks of one vocabulary. Each lives as long as its Sequence."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._masks: WeakKeyDictionary[Sequence, Mask] = WeakKeyDictionary()
        self._building = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def mask(self, sequence: Sequence) -> Mask | None:
        """The first call for a Sequence compiles its grammar, which may be slow or be refused."""
        if (grammar := sequence.shape.grammar) is None:
            return None
        if (trunk := sequence.trunk or sequence) not in self._masks:
            self._masks[trunk] = self._compile(grammar, sequence)
        return self._masks[trunk]

    def _compile(self, grammar: str, sequence: Sequence) -> Mask:
        from llguidance import LLMatcher, LLParserLimits

        with self._building:
            tokenizer = self._tokenizer = self._tokenizer or _tokenizer(self._vocabulary)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_logit_bias()  # finds a schema that nothing can even start
        if matcher.is_error():
            problem = _problem(matcher.get_error())
            raise SettingsError(f"A schema cannot be used: {problem}. Correct or simplify it.")
        if (prefill := sequence.shape.prefill) and not matcher.consume_tokens(
            tokenizer.tokenize_str(prefill)
        ):
            raise SettingsError(
                "The assistant's last message is not the start of an answer in this format. "
                "Leave it out, or set continue_final_message to false."
            )
        mask = Mask(matcher)
        mask.allowed(sequence.answer)
        return mask


class _Tokens:
    """A vocabulary as llguidance reads it. A first byte of FF keeps a token out of all text."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        special = {*vocabulary.markers.values(), *vocabulary.end_tokens}
        pieces = enumerate(map(vocabulary.piece, range(vocabulary.size)))
        self.tokens = [
            b"\xff<[%d]>" % token if token in special or b"\xff" in piece or not piece else piece
            for token, piece in pieces
        ]
        self.eos_token_id = min(vocabulary.end_tokens)
        self._bytes = {piece[0]: t for t, piece in enumerate(self.tokens) if len(piece) == 1}
        self._vocabulary = vocabulary

    def __call__(self, data: bytes) -> list[int]:
        """For text that a grammar forces, so that it has the tokens that the model knows it by."""
        tokens = self._vocabulary.encode_continuation(data.decode())
        if b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]  # it was normalized


def _tokenizer(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if not vocabulary.end_tokens:
        raise SettingsError("This model has no end token, so it cannot follow a schema.")
    tokens = TokenizerWrapper(_Tokens(vocabulary))
    return LLTokenizer(tokens, eos_token=sorted(vocabulary.end_tokens))


def _problem(error: str) -> str:
    """llguidance's reason, without its excerpt of a grammar that the user never saw."""
    if error.startswith("NoExtension"):
        return "no value satisfies it"
    reason = re.split(r"\n *\d+ \||<non-verbose/>", error)[0]
    reason = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: |\. Enable .*", "", reason)
    return "".join(filter(str.isprintable, " ".join(reason.split())))[:300].rstrip(".")

"""Which tokens a Sequence's grammar allows next. Any decoder can ask.

Like KV cells, a matcher is only a cache of the tokens: it is moved to whatever answer it is asked
about, so drafts that were rejected and rounds that were dropped leave no trace.
"""

import re
import threading
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tenuto.core.errors import EngineError, SettingsError
from tenuto.core.matcher import SPECIAL, Matcher, TokenIndex
from tenuto.core.sequence import Sequence, Shape
from tenuto.core.sharing import common_prefix
from tenuto.core.vocabulary import Vocabulary

Allowed: TypeAlias = NDArray[np.bool_]  # for each token

MAX_NUMBER_DIGITS = 21  # before a number's point, and after it; any 64-bit integer has fewer
MAX_EXPONENT_DIGITS = 3
MAX_STRING_DIGITS = 128

_LAST_DIGITS = re.compile(rb"(?:(?P<exponent>[eE][-+]?)|(?P<point>\.)|(?<![0-9]))(?P<run>[0-9]+)\Z")
_TAIL_BYTES = 512  # of free text, in which a trigger is looked for


class _GrammarVocabulary:
    """A vocabulary as grammars use it, and the bound on digits that JSON's own grammar lacks.

    It takes about a second to make for a large vocabulary. Any thread may then use it.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.end_tokens:
            raise SettingsError("This model has no end token, so it cannot follow a schema.")
        special = {*vocabulary.markers.values(), *vocabulary.end_tokens}
        pieces = [
            SPECIAL + b"<[%d]>" % token
            if token in special or SPECIAL in piece or not piece
            else piece
            for token, piece in enumerate(map(vocabulary.piece, range(vocabulary.size)))
        ]
        singles = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

        def encode(data: bytes) -> list[int]:
            """The tokens that the model knows `data` by, or else one for each byte."""
            tokens = vocabulary.encode_continuation(data.decode(errors="replace"))
            if b"".join(pieces[token] for token in tokens) == data:
                return tokens
            return [singles[byte] for byte in data if byte in singles]  # it was normalized

        self.text, self.encode = vocabulary.piece, encode
        self.tokenizer = TokenIndex(pieces, vocabulary.end_tokens, self.encode)
        self._digits = np.array([piece[:1].isdigit() for piece in pieces])
        self._zeros = np.array([piece[:1] == b"0" for piece in pieces])
        self._quote = self.encode(b'"')
        self._after_number = [*self.encode(b"\n"), *vocabulary.end_tokens]

    def without_endless_digits(self, allowed: Allowed, answer: list[int]) -> Allowed:
        """Rules out more digits after a long run, which a model might else continue for ever."""
        if not (answer and (found := _LAST_DIGITS.search(self._digits_and_before(answer)))):
            return allowed
        run = found["run"]
        if len(run) >= MAX_STRING_DIGITS:
            barred = self._digits
        elif allowed[self._quote].any():  # in a string that may end here
            barred = None
        elif allowed[self._after_number].any():  # in a number that may
            most = MAX_EXPONENT_DIGITS if found["exponent"] else MAX_NUMBER_DIGITS
            barred = self._digits if len(run) >= most else None
        else:  # 0.000... must come to another digit, if the schema wants more than 0
            barred = self._zeros if found["point"] and run == b"0" * MAX_NUMBER_DIGITS else None
        return allowed if barred is None or not (rest := allowed & ~barred).any() else rest

    def _digits_and_before(self, answer: list[int]) -> bytes:
        start = len(answer) - 1
        while start and len(answer) - start <= MAX_STRING_DIGITS and self._digits[answer[start]]:
            start -= 1
        return b"".join(map(self.text, answer[max(0, start - 1) :]))


class _WholeMask:
    """Constrains an answer by its grammar from the first token after `prefill` to the last."""

    def __init__(self, grammar: str, prefill: str, indexed: _GrammarVocabulary) -> None:
        self._matcher, self._indexed = Matcher(indexed.tokenizer, grammar), indexed
        self._answer: list[int] = []
        self._matcher.allowed()  # finds a schema that nothing can even start
        if problem := self._matcher.problem:
            raise SettingsError(f"A schema cannot be used: {problem}. Correct or simplify it.")
        if not self.starts_with(tokens := indexed.encode(prefill.encode())):
            raise SettingsError(
                "The assistant's last message is not the start of an answer in this format. "
                "Leave it out, or set continue_final_message to false."
            )
        self._move_to(tokens)
        self._answer = []  # answers start after those

    def allowed(self, answer: list[int]) -> Allowed:
        """For each token, whether it may follow `answer`."""
        self._move_to(answer)
        allowed = self._matcher.allowed()
        self._check()
        return self._indexed.without_endless_digits(allowed, answer)

    def allowed_after_guesses(self, answer: list[int]) -> Allowed | None:
        """None if the grammar would not have taken those, which must not reach the matcher."""
        kept = common_prefix(answer, self._answer)
        self._move_to(answer[:kept])
        is_open = not self._matcher.is_stopped
        if not (is_open and (kept == len(answer) or self._matcher.accepts(answer[kept:]))):
            return None
        return self.allowed(answer)

    def is_complete(self, answer: list[int]) -> bool:
        """Whether nothing can follow `answer`."""
        self._move_to(answer)
        return self._matcher.is_stopped

    def starts_with(self, tokens: list[int]) -> bool:
        self._move_to([])
        return not tokens or self._matcher.accepts(tokens)

    def _move_to(self, answer: list[int]) -> None:
        kept = common_prefix(answer, self._answer)
        if kept < len(self._answer):
            self._matcher.roll_back(len(self._answer) - kept)
        if kept < len(answer):
            self._matcher.consume(answer[kept:])
        self._answer = answer.copy()
        self._check()

    def _check(self) -> None:
        if problem := self._matcher.problem:
            raise EngineError(f"The answer cannot go on by its schema: {problem}. Simplify that.")


class _State(NamedTuple):
    """The state of a `_CallMask` after one token of the answer."""

    tail: bytes = b""  # the end of the free text since its start, its thinking or its last call
    thinking: bool = False
    call_start: int | None = None  # the index of the first token that the grammar chose
    opening: tuple[int, ...] = ()  # what followed the trigger before that, as tokens


class _CallMask:
    """Constrains only tool calls: from each match of the trigger to the end of that call."""

    def __init__(self, call: _WholeMask, shape: Shape, indexed: _GrammarVocabulary) -> None:
        self._call, self._shape, self._indexed = call, shape, indexed
        self._trigger = re.compile(shape.trigger.encode())
        self._answer: list[int] = []
        self._states = [_State(thinking=bool(shape.thinking and shape.thinking.begun))]

    def allowed(self, answer: list[int]) -> Allowed | None:
        """None outside a call, where every token may follow."""
        kept = common_prefix(answer, self._answer)
        del self._answer[kept:], self._states[kept + 1 :]
        for token in answer[kept:]:
            self._answer.append(token)
            self._states.append(self._after(self._states[-1], token))
        state = self._states[-1]
        return None if state.call_start is None else self._call.allowed(self._call_tokens(state))

    def allowed_after_guesses(self, answer: list[int]) -> Allowed | None:
        """None outside a call, and if the call's grammar would not have taken those."""
        kept = common_prefix(answer, self._answer)
        allowed = self.allowed(answer[:kept])
        for end in range(kept, len(answer)):
            if allowed is not None and not allowed[answer[end]]:
                return None
            allowed = self.allowed(answer[: end + 1])
        return allowed

    def is_complete(self, answer: list[int]) -> bool:
        return False

    def _after(self, state: _State, token: int) -> _State:
        if state.call_start is not None:
            return _State() if self._call.is_complete(self._call_tokens(state)) else state
        spelled = self._shape.spellings.get(token, "").encode() or self._indexed.text(token)
        tail, thinking = state.tail + spelled, state.thinking
        if tags := self._shape.thinking:
            thinking |= tail.lstrip().startswith(tags.start.encode())
            if thinking and tags.end.encode() in tail:
                tail, thinking = tail.partition(tags.end.encode())[2], False
        if not thinking and (match := self._trigger.search(tail)):
            tail, opening = tail[match.end() :], self._encode(tail[match.end() :])
            if self._call.starts_with(opening):
                return _State(call_start=len(self._answer), opening=tuple(opening))
        # The dots keep the rest from being taken for the start of the text.
        return _State(b"..." + tail[-_TAIL_BYTES:] if len(tail) > _TAIL_BYTES else tail, thinking)

    def _encode(self, text: bytes) -> list[int]:
        """What the answer has of a call when that is recognized, with its markers as tokens."""
        markers = {spelling.encode(): token for token, spelling in self._shape.spellings.items()}
        longest_first = b"|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        parts = filter(None, re.split(b"(%b)" % (longest_first or b"(?!)"), text))
        each = (
            [markers[part]] if part in markers else self._indexed.encode(part) for part in parts
        )
        return [token for tokens in each for token in tokens]

    def _call_tokens(self, state: _State) -> list[int]:
        return [*state.opening, *self._answer[state.call_start :]]


class Grammars:
    """The masks of one vocabulary. Each lives as long as its Sequence, for one thread at a time."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._masks: WeakKeyDictionary[Sequence, _WholeMask | _CallMask] = WeakKeyDictionary()
        self._building = threading.Lock()
        self._indexed: _GrammarVocabulary | None = None

    def mask(self, sequence: Sequence) -> _WholeMask | _CallMask | None:
        """The first call for a Sequence compiles its grammar, which may be slow or be refused."""
        shape, root = sequence.shape, sequence.root or sequence
        if shape.grammar is None:
            return None
        if root not in self._masks:
            with self._building:
                indexed = self._indexed = self._indexed or _GrammarVocabulary(self._vocabulary)
            whole = _WholeMask(shape.grammar, shape.prefill, indexed)
            mask = _CallMask(whole, shape, indexed) if shape.trigger else whole
            mask.allowed(sequence.answer)
            self._masks[root] = mask
        return self._masks[root]

"""Which tokens a Sequence's grammar allows next. Any decoder can ask.

Like KV cells, a matcher is only a cache of the tokens: it is moved to whatever answer it is asked
about, so drafts that were rejected and rounds that were dropped leave no trace.
"""

import re
import threading
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from tenuto.core.errors import EngineError, SettingsError
from tenuto.core.matcher import Matcher
from tenuto.core.sequence import Sequence, Shape
from tenuto.core.sharing import common_prefix
from tenuto.core.vocabulary import Vocabulary
from tenuto.decoding.grammar_vocabulary import Allowed, GrammarVocabulary

_TAIL_BYTES = 512  # of free text, in which a trigger is looked for


class Mask(Protocol):
    """One Sequence's grammar. One thread at a time may use it."""

    def allowed(self, answer: list[int]) -> Allowed | None:
        """For each token, whether it may follow `answer`. None: all may."""

    def is_complete(self, answer: list[int]) -> bool:
        """Whether nothing can follow `answer`."""


class _WholeMask:
    """Holds an answer to its grammar from the first token to the last."""

    def __init__(self, grammar: str, indexed: GrammarVocabulary) -> None:
        self._matcher, self._indexed = Matcher(indexed.tokenizer, grammar), indexed
        self._answer: list[int] = []
        self._matcher.allowed()  # finds a schema that nothing can even start
        if problem := self._matcher.problem:
            raise SettingsError(f"A schema cannot be used: {problem}. Correct or simplify it.")

    def allowed(self, answer: list[int]) -> Allowed:
        self._move_to(answer)
        allowed = self._matcher.allowed()
        self._check()
        return self._indexed.without_endless_digits(allowed, answer)

    def is_complete(self, answer: list[int]) -> bool:
        self._move_to(answer)
        return self._matcher.is_stopped

    def starts_with(self, tokens: list[int]) -> bool:
        self._move_to([])
        return not tokens or self._matcher.accepts(tokens)

    def skip(self, tokens: list[int]) -> None:
        """From now on, answers start after these."""
        self._move_to(tokens)
        self._answer = []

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


class _Place(NamedTuple):
    """Where an answer is after one of its tokens."""

    tail: bytes = b""  # the end of the free text since its start, its thinking or its last call
    thinking: bool = False
    call_start: int | None = None  # the index of the first token that the grammar chose
    opening: tuple[int, ...] = ()  # what followed the trigger before that, as tokens


class _CallMask:
    """Leaves an answer free, but holds it to the grammar from each trigger to that call's end."""

    def __init__(
        self, call: _WholeMask, trigger: str, shape: Shape, indexed: GrammarVocabulary
    ) -> None:
        self._call, self._shape, self._indexed = call, shape, indexed
        self._trigger = re.compile(trigger.encode())
        self._answer: list[int] = []
        self._places = [_Place(thinking=bool(shape.thinking and shape.thinking.begun))]

    def allowed(self, answer: list[int]) -> Allowed | None:
        kept = common_prefix(answer, self._answer)
        del self._answer[kept:], self._places[kept + 1 :]
        for token in answer[kept:]:
            self._answer.append(token)
            self._places.append(self._after(self._places[-1], token))
        place = self._places[-1]
        return None if place.call_start is None else self._call.allowed(self._call_tokens(place))

    def is_complete(self, answer: list[int]) -> bool:
        return False

    def _after(self, place: _Place, token: int) -> _Place:
        if place.call_start is not None:
            return _Place() if self._call.is_complete(self._call_tokens(place)) else place
        spelled = self._shape.spellings.get(token, "").encode() or self._indexed.text(token)
        tail, thinking = place.tail + spelled, place.thinking
        if tags := self._shape.thinking:
            thinking |= tail.lstrip().startswith(tags.start.encode())
            if thinking and tags.end.encode() in tail:
                tail, thinking = tail.partition(tags.end.encode())[2], False
        if not thinking and (match := self._trigger.search(tail)):
            tail, opening = tail[match.end() :], self._indexed.encode(tail[match.end() :])
            if self._call.starts_with(opening):
                return _Place(call_start=len(self._answer), opening=tuple(opening))
        # The dots keep the rest from being taken for the start of the text.
        return _Place(b"..." + tail[-_TAIL_BYTES:] if len(tail) > _TAIL_BYTES else tail, thinking)

    def _call_tokens(self, place: _Place) -> list[int]:
        return [*place.opening, *self._answer[place.call_start :]]


class Grammars:
    """The masks of one vocabulary. Each lives as long as its Sequence."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._masks: WeakKeyDictionary[Sequence, Mask] = WeakKeyDictionary()
        self._building = threading.Lock()
        self._indexed: GrammarVocabulary | None = None

    def mask(self, sequence: Sequence) -> Mask | None:
        """The first call for a Sequence compiles its grammar, which may be slow or be refused."""
        if (grammar := sequence.shape.grammar) is None:
            return None
        if (trunk := sequence.trunk or sequence) not in self._masks:
            self._masks[trunk] = self._compile(grammar, sequence)
        return self._masks[trunk]

    def _compile(self, grammar: str, sequence: Sequence) -> Mask:
        with self._building:
            indexed = self._indexed = self._indexed or GrammarVocabulary(self._vocabulary)
        shape, whole = sequence.shape, _WholeMask(grammar, indexed)
        prefill = indexed.encode(shape.prefill.encode())
        if not whole.starts_with(prefill):
            raise SettingsError(
                "The assistant's last message is not the start of an answer in this format. "
                "Leave it out, or set continue_final_message to false."
            )
        whole.skip(prefill)
        mask = _CallMask(whole, shape.trigger, shape, indexed) if shape.trigger else whole
        mask.allowed(sequence.answer)
        return mask

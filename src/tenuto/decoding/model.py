"""One model, as decoders use it."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial

from tenuto.core.model import Adapter, Head, Model, Tiles
from tenuto.core.sequence import Segment, Sequence
from tenuto.core.sharing import Owner
from tenuto.core.vocabulary import Vocabulary
from tenuto.decoding import sampling
from tenuto.decoding.decoder import Need
from tenuto.decoding.draft_budget import AcceptanceRates, DraftBudget
from tenuto.decoding.drafters.earlier import EarlierAnswers
from tenuto.decoding.grammar import Grammars
from tenuto.decoding.pace import Pace

_REPLAYING, _COMPUTING_AGAIN = 0.1, 1.2  # single steps, to take a recurrent state back


@dataclass(frozen=True, eq=False)
class DecodingModel:
    """A model with its vocabulary and statistics. A generation's copy sets `name` and the rest."""

    model: Model
    vocabulary: Vocabulary
    grammars: Grammars
    exact: bool = True
    recurrent: bool = False
    fingerprint: Hashable = None  # equal for those whose token ids mean the same
    pace: Pace = field(default_factory=Pace)
    acceptance: AcceptanceRates = field(default_factory=AcceptanceRates)  # of guesses at its tokens
    earlier: EarlierAnswers = field(default_factory=EarlierAnswers)
    # The last prompt that it drafted for, which its cache may still hold.
    last_read: deque[tuple[Owner, list[int]]] = field(default_factory=partial(deque, maxlen=1))
    open_head: Callable[[], Head] | None = None
    name: str = ""  # in its team
    assists: bool = False  # what it writes goes to a larger model first
    own_context: int | None = None  # of the conversation, if that is not the model's usual one
    adapter: Adapter | None = None
    tiles: Tiles | None = None
    head: Head | None = None

    @property
    def context(self) -> int:
        return self.own_context or self.model.capacity.context

    def can_read(self, sequence: Sequence) -> bool:
        """Whether `sequence` fits its context and vocabulary, which vary within a family."""
        largest = max(sequence.largest_token, max(sequence.settings.logit_bias, default=0))
        return len(sequence.tokens) <= self.context and largest < self.vocabulary.size

    def budget(self, sequence: Sequence) -> DraftBudget:
        capacity = self.model.capacity
        rows = min(sequence.tokens_left, capacity.step_rows, capacity.step_tokens)
        most = min(rows - 1, self.context - len(sequence.tokens))
        if not self.recurrent:
            return DraftBudget(self.pace, most)
        # libllama reads the weights again for each different length of span in a recurrent step.
        most = 0 if self.pace.others else most
        return DraftBudget(self.pace, most, _REPLAYING if capacity.replays else _COMPUTING_AGAIN)

    def spell(self, token: int, sequence: Sequence) -> bytes:
        return sequence.shape.spellings.get(token, "").encode() or self.vocabulary.piece(token)

    def need(self, sequence: Sequence, guesses: Iterable[int] = (), preview: bytes = b"") -> Need:
        """Asks for the logits after `sequence`, and after each of `guesses`."""
        tokens = [*sequence.tokens, *guesses]
        rows = 1 + len(tokens) - len(sequence.tokens)
        tentative = sequence.tentative + rows - 1
        own = self.adapter, self.tiles, self.head
        return Need(self.model, tokens, rows, tentative, self.assists, preview, *own)

    def write(self, logits: sampling.Row, sequence: Sequence) -> Segment:
        """Samples this model's next token from `logits`, within the sequence's grammar."""
        mask, end_tokens = self.grammars.mask(sequence), self.vocabulary.end_tokens
        allowed = mask.allowed(sequence.answer) if mask else None
        token = sampling.choose(logits, sequence, end_tokens, allowed, self.name)
        confidence = sampling.probability(logits, token) if self.name else 1.0
        if token in end_tokens:
            return Segment(self.name, (), b"", ends=True, confidence=confidence)
        settings, piece = sequence.settings, self.vocabulary.piece
        logprobs = (
            (sampling.logprob(logits, token, settings.top_logprobs, piece, self.name),)
            if settings.logprobs
            else ()
        )
        data = self.spell(token, sequence)
        ends = mask is not None and mask.is_complete([*sequence.answer, token])
        return Segment(self.name, (token,), data, logprobs, ends, confidence=confidence)

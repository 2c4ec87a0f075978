"""The cascade: a smaller model writes, and a larger one catches up on several tokens at once.

A smaller model's token stands if it was confident, and the larger one finds it plausible. Otherwise
the larger one's is used, and whatever was written after it is rolled back. So each token depends on
the two models' logits at its own position alone, and not on when the larger one caught up.
"""

import math
import re
from collections.abc import Generator

from tenuto.core.errors import EngineError
from tenuto.core.model import Logits
from tenuto.core.sequence import Segment, Sequence
from tenuto.core.team import Cascade
from tenuto.decoding.decoder import Need, Round
from tenuto.decoding.draft_budget import DraftBudget, GuessKind, by_confidence
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.plain import PlainDecoder
from tenuto.decoding.sampling import Row

# Another word usually says the same thing, but another digit or sign never does.
_FIGURE = re.compile(rb"[0-9+*/=%<>-]")


class CascadeDecoder(PlainDecoder):
    """`lower` may be another cascade, for three tiers or more."""

    def __init__(self, writer: DecodingModel, lower: PlainDecoder, rule: Cascade) -> None:
        super().__init__(writer)
        self.exact = writer.exact and lower.exact
        self._lower, self._rule = lower, rule

    def prepare(self, sequence: Sequence) -> None:
        super().prepare(sequence)
        self._lower.prepare(sequence)

    def round(self, sequence: Sequence) -> Round:
        if not self._lower.writer.can_read(sequence):
            return (yield from super().round(sequence))
        if not self._rule.threshold:
            return (yield from self._lower.round(sequence))
        if self._rule.plausibility:
            return (yield from self._checked(sequence))
        proposals = yield from self._lower.round(sequence)
        sure = next((n for n, one in enumerate(proposals) if not self._is_sure(one)), None)
        return proposals[:sure] or (yield from super().round(sequence))

    def _checked(self, sequence: Sequence) -> Round:
        writer, budget = self.writer, self.writer.budget(sequence)
        pending = yield from self._propose(sequence, budget)
        preview = budget.preview([proposal.data for proposal in pending])
        logits = yield writer.need(sequence, (one.tokens[0] for one in pending[:-1]), preview)

        branch = sequence.branch()
        for row, proposal in zip(logits, pending, strict=True):
            branch.append(segment := self._settle(proposal, row, branch))
            writer.acceptance.learn(self._kind(proposal), segment.tokens == proposal.tokens)
            if segment.ends or segment.tokens != proposal.tokens:
                break
        return branch.segments[len(sequence.segments) :]

    def _propose(
        self, sequence: Sequence, budget: DraftBudget
    ) -> Generator[Need, Logits, list[Segment]]:
        """Lets the smaller model write ahead, until a rollback is too likely for that to pay."""
        lower, branch, pending = self._lower, sequence.branch(), list[Segment]()
        to_show = sequence.settings.preview and not sequence.segments
        while True:
            try:
                proposals = yield from lower.round(branch)
            except EngineError:
                if not pending:
                    raise
                return pending  # the error counts only if the pending tokens are accepted
            seconds = lower.writer.pace.seconds(1)
            budget.spend(seconds)
            for proposal in proposals:
                pending.append(proposal)
                branch.append(proposal)
                if proposal.ends or not all(
                    w.can_read(branch) for w in (lower.writer, self.writer)
                ):
                    return pending
                chance = self.writer.acceptance.chance(self._kind(proposal))
                if not budget.take(chance, seconds * (proposal is proposals[-1]), to_show=to_show):
                    return pending

    def _settle(self, proposal: Segment, row: Row, sequence: Sequence) -> Segment:
        own = self.writer.write(row, sequence)
        if not self._is_sure(proposal):
            return own
        if own.tokens == proposal.tokens:
            return proposal
        plausible = math.exp(row[proposal.tokens[0]] - row.max()) >= self._rule.plausibility
        return proposal if plausible and not _FIGURE.search(own.data + proposal.data) else own

    def _is_sure(self, proposal: Segment) -> bool:
        """Whether the smaller model was confident. It never is of an end: the largest decides."""
        known = bool(proposal.tokens) and proposal.tokens[0] < self.writer.vocabulary.size
        return known and proposal.confidence >= self._rule.threshold

    def _kind(self, proposal: Segment) -> GuessKind:
        kind = by_confidence((proposal.model, self._is_sure(proposal)), proposal.confidence)
        return kind._replace(prior=(1 + kind.prior) / 2) if self._is_sure(proposal) else kind

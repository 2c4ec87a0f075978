"""Rules for the cascade that are measured beside Tenuto's own. Each gives one text for one prompt.

Importing this lets `chat(cascade=...)` take them.
"""

import math
from dataclasses import dataclass

import tenuto
from tenuto.decoding import cascade
from tenuto.hosting.teams import decoders


@dataclass(frozen=True)
class Deferred(tenuto.Cascade):
    """A token that the large model would not have chosen stands only if the two then agree on the
    next `window` (after FLy, arXiv 2511.22972)."""

    window: int = 2


@dataclass(frozen=True)
class Stretches(tenuto.Cascade):
    """The large model judges `length` tokens together, in one long step. They may lose `allowance`
    in log-probability against its own choices."""

    length: int = 16
    allowance: float = 3


class DeferredDecoder(cascade.CascadeDecoder):
    def _checked(self, sequence):
        pending = yield from self._propose(sequence, self.writer.budget(sequence))
        verdicts = yield from self._judge(sequence, pending)
        for n, proposal in enumerate(pending):
            own, kept = verdicts[n]
            if kept.tokens != own.tokens:
                end = n + 1 + self._rule.window
                if len(pending) < end and _agree(pending[n + 1 :], verdicts[n + 1 :]):
                    branch = _after(sequence, pending)
                    more = yield from _write(self._lower, branch, end - len(pending))
                    verdicts += yield from self._judge(branch, more)
                    pending += more
                if not _agree(pending[n + 1 : end], verdicts[n + 1 : end]):
                    kept = own
            self.writer.acceptance.learn(self._kind(proposal), kept.tokens == proposal.tokens)
            if kept.ends or kept.tokens != proposal.tokens:
                return [*pending[:n], kept]
        return pending

    def _judge(self, sequence, pending):
        """For each: the large model's own choice, and the choice of Tenuto's rule."""
        if not pending:
            return []
        logits = yield self.writer.need(sequence, (one.tokens[0] for one in pending[:-1]))
        branch, verdicts = sequence.branch(), []
        for row, proposal in zip(logits, pending, strict=True):
            verdicts.append((self.writer.write(row, branch), self._settle(proposal, row, branch)))
            branch.append(proposal)
        return verdicts


class StretchDecoder(cascade.CascadeDecoder):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._losses = {}  # by position

    def _propose(self, sequence, budget):
        if self.writer.pace.others:  # a step among other answers is long already
            return super()._propose(sequence, budget)
        return _write(self._lower, sequence, self._rule.length)

    def _settle(self, proposal, row, sequence):
        at, kept = len(sequence.tokens), super()._settle(proposal, row, sequence)
        loss = row.max() - row[kept.tokens[0]] if kept.tokens else 0
        before = math.fsum(self._losses.get(at - n, 0) for n in range(1, self._rule.length))
        stands = before + loss <= self._rule.allowance
        self._losses[at] = loss * stands
        return kept if stands else self.writer.write(row, sequence)


def _write(decoder, sequence, count):
    """Fewer than `count` only where the answer ends."""
    branch, start = sequence.branch(), len(sequence.segments)
    while len(branch.segments) < start + count and branch.tokens_left > 0:
        if branch.segments and branch.segments[-1].ends:
            break
        for segment in (yield from decoder.round(branch)):
            branch.append(segment)
    return branch.segments[start : start + count]


def _after(sequence, segments):
    branch = sequence.branch()
    for segment in segments:
        branch.append(segment)
    return branch


def _agree(pending, verdicts):
    return all(one.tokens == own.tokens for one, (own, _) in zip(pending, verdicts, strict=True))


_DECODERS = {
    tenuto.Cascade: cascade.CascadeDecoder,
    Deferred: DeferredDecoder,
    Stretches: StretchDecoder,
}
decoders.CascadeDecoder = lambda writer, lower, rule: _DECODERS[type(rule)](writer, lower, rule)

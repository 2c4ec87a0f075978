"""Loads a large and a small model, and times and scores their answers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

from tenuto.api.load import load
from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import MemoryLimitError, SettingsError
from tenuto.core.events import Notice, Progress, Report, Result
from tenuto.core.options import LoadOptions
from tenuto.core.sequence import Segment
from tenuto.core.sequence import Sequence as TokenSequence
from tenuto.core.settings import Settings
from tenuto.core.team import Cascade
from tenuto.decoding import sampling
from tenuto.decoding.decoder import Round
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.plain import PlainDecoder
from tenuto.diagnose.calibration.prompts import Problem
from tenuto.diagnose.calibration.rows import Condition, Run, Score
from tenuto.engine.generation import Generation
from tenuto.hosting.decoders import DecoderBuilder
from tenuto.hosting.teams.fingerprint import fingerprint_of
from tenuto.store import ModelEntry, Store, teams
from tenuto.store.entry import StoredModel
from tenuto.store.references import parse_reference

_WARM_UP_TOKENS = 8


@dataclass(frozen=True, slots=True)
class Task:
    """A prompt with its settings, which every condition answers in turn."""

    prompt: Problem
    max_tokens: int
    temperature: float
    seed: int


class Pair:
    """Two loaded models, named by `large` and `small` in a way that works from any folder. A method
    raises TimeoutError when `perf_counter` passes its `deadline`."""

    def __init__(self, model: LoadedModel, large: str, small: str) -> None:
        self.large, self.small, self.threads = large, small, model.threads
        self._model, self._host = model, model._host
        with self._host.borrow():
            models = (self._host.main, self._host.partner_models[0])
            self.tokenizers_differ = len({fingerprint_of(model.vocabulary) for model in models}) > 1
        self._salts = map(str, count())
        self._scores: dict[tuple[tuple[int, ...], ...], Score] = {}

    def warm_up(self, deadline: float) -> float:
        """Runs both models once, and returns the large one's seconds for a token."""
        brief: dict[str, Any] = {"max_tokens": _WARM_UP_TOKENS, "ignore_eos": True, "draft": "off"}
        alone = Cascade((self.small,), threshold=0)
        _finished(self._model.complete("1, 2,", cascade=alone, **brief), deadline)
        timings = _finished(self._model.complete("1, 2,", cascade=False, **brief), deadline).timings
        return timings.predicted_ms / 1000 / max(1, timings.predicted_n - 1)

    def run(self, condition: Condition, task: Task, deadline: float) -> Run:
        """Times one answer. It starts with the prompt in the large model's cache only."""
        messages, salt = task.prompt.messages, next(self._salts)
        settings: dict[str, Any] = {
            "cache_salt": salt,
            "cascade": False,
            "max_tokens": task.max_tokens,
            "seed": task.seed,
            "temperature": task.temperature,
            "think": False if self.tokenizers_differ else None,  # each has a format of its own
            "truncate": False,
        }
        reading: dict[str, Any] = {**settings, "max_tokens": 1, "draft": "off"}
        _finished(self._model.chat(messages, **reading), deadline)
        began = perf_counter()
        reply = self._model.chat(messages, **settings | condition.team.settings)
        result = _finished(reply, deadline)
        seconds = perf_counter() - began

        by_small = sum(n for name, n in result.tokens_by_model.items() if name != self._model._lead)
        tokens = self._in_large_tokens(result) if by_small else result.tokens
        cut = result.finish_reason == "length"
        return Run(
            max(1, len(tokens) + (not cut)) / seconds,  # choosing to end takes a step too
            by_small / max(1, len(result.tokens)),
            self._score(reply.control.prompt, tokens, salt, deadline),
            task.prompt.is_answered_by(result.text),
            cut,
        )

    def _in_large_tokens(self, result: Result) -> Sequence[int]:
        with self._host.borrow():
            vocabulary = self._host.vocabulary
            if self.tokenizers_differ or max(result.tokens) >= vocabulary.size:
                return vocabulary.encode_continuation(result.text)
        return result.tokens

    def _score(
        self, prompt: tuple[int, ...], tokens: Sequence[int], salt: str, deadline: float
    ) -> Score:
        """The large model's score for `tokens`, cached since conditions often write the same."""
        if (key := (prompt, tuple(tokens))) not in self._scores:
            room = min(len(tokens), self._model.context - len(prompt))
            forced = TokenSequence(prompt, Settings(cache_salt=salt), 0, room)
            builder = _ForcedBuilder(
                self._host, self._model._entry, forced.settings, self._model.context
            )
            builder.tokens = tokens
            reply = self._model._submit(builder, forced, Generation())
            self._scores[key] = Score.of(_finished(reply, deadline).logprobs)
        return self._scores[key]


class _ForcedBuilder(DecoderBuilder):
    tokens: Sequence[int] = ()  # the text that the main model is forced to write

    def _solo(self, writer: DecodingModel, drafter: DecodingModel | None = None) -> PlainDecoder:
        return _ForcedDecoder(writer, self.tokens)


class _ForcedDecoder(PlainDecoder):
    """Writes the given tokens, many to a step, each with its log-probability and the likeliest."""

    def __init__(self, writer: DecodingModel, tokens: Sequence[int]) -> None:
        super().__init__(writer)
        self._tokens = tokens

    def round(self, sequence: TokenSequence) -> Round:
        capacity, piece = self.writer.model.capacity, self.writer.vocabulary.piece
        count = min(sequence.tokens_left, capacity.step_rows, capacity.step_tokens)
        tokens = self._tokens[len(sequence.answer) :][:count]
        logits = yield self.writer.need(sequence, tokens[:-1])
        return [
            Segment("", (token,), piece(token), (sampling.logprob(row, token, 1, piece),))
            for row, token in zip(logits, tokens, strict=True)
        ]


@contextmanager
def load_pair(large: str, small: str, options: LoadOptions, report: Report) -> Iterator[Pair]:
    (large, main), (small, partner) = _resolve(large, report), _resolve(small, report)
    if StoredModel.of(main).key == StoredModel.of(partner).key:
        raise SettingsError(
            f"{large} and {small} are the same model. Give a smaller one as --small."
        )
    if partner.path.stat().st_size > main.path.stat().st_size:
        report(Notice(f"{small} is the larger of the two. Did you mean them the other way round?"))
    cascade = Cascade((small,))
    with load(large, cascade=cascade, progress=_once(report), **options.for_timing()) as model:
        if model._host.plan.in_turn:
            raise MemoryLimitError(
                "This pair cannot pay, since it does not fit in memory together. Choose a smaller "
                "--small or --context, or raise --memory-limit."
            )
        yield Pair(model, large, small)


def _resolve(reference: str, report: Report) -> tuple[str, ModelEntry]:
    """A model's stored name, or else its absolute path, and its entry."""
    entry = Store().resolve(reference, report)
    if teams.is_team(entry):
        raise SettingsError(f"{entry.name} is a team. Name one of its models.")
    is_file = entry.owner == "user" and isinstance(parse_reference(reference), Path)
    return str(entry.path) if is_file else entry.name, entry


def _once(report: Report) -> Report:
    """Reports each notice only once, since every answer repeats those of its team."""
    told: set[Notice] = set()

    def tell(event: Progress | Notice) -> None:
        if event not in told:
            report(event)
        if isinstance(event, Notice):
            told.add(event)

    return tell


def _finished(reply: Reply, deadline: float) -> Result:
    with reply:
        return reply.result(max(0, deadline - perf_counter()))

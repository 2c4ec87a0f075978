"""Models with different tokenizers in one answer: specialists, and a user's rule."""

from itertools import groupby

import numpy as np
import pytest

from support.pairs import pace
from support.scripted import END_TOKEN, SIZE, ByteVocabulary, Rig, ScriptedModel, events, result
from tenuto.core.errors import SettingsError
from tenuto.core.events import Text
from tenuto.core.model import Capacity
from tenuto.core.sequence import Sequence
from tenuto.core.settings import Settings
from tenuto.decoding.handover import Handover
from tenuto.decoding.plain import PlainDecoder
from tenuto.decoding.routed import RoutedDecoder
from tenuto.decoding.specialists import SpecialistDecoder
from tenuto.decoding.speculative import SpeculativeDecoder

TEXT = (
    "Once a fox né ran. Sum: 3.5 and 4.5 is 8.\nSum again 🎉 done. Then it slept. Once a fox ran."
)


class Mirrored(ByteVocabulary):
    """Another tokenizer: each byte has another id."""

    def __init__(self):
        super().__init__()
        self.piece = lambda token: bytes([255 - token]) if token < 256 else b""

    def encode_continuation(self, text):
        return [255 - byte for byte in text.encode()]


def reading(vocabulary, prompt):
    """A script that goes on with TEXT, and only if it has seen its own prompt and TEXT so far."""
    whole = [*prompt, *vocabulary.encode_continuation(TEXT), END_TOKEN]

    def script(seen):
        return 100.0 * (np.arange(SIZE) == (whole[len(seen)] if seen == whole[: len(seen)] else 0))

    return script


class BySum:
    """Gives the specialist what follows a sentence that mentions a sum or ends in "ran."."""

    def __init__(self):
        self.asked = []

    def choose(self, question, answer, current):
        self.asked.append(answer)
        return 0 if answer.rstrip().endswith(("né ran.", "Sum:", "8.")) else None


class Duet(Rig):
    def __init__(self, kind=PlainDecoder, capacity=None):
        super().__init__()
        fingerprints = {"main": 0, "other": 1}
        self.decoders = {}
        for name, vocabulary, prompt, room in (
            ("other", Mirrored(), (7, 7, 7), capacity),
            ("main", ByteVocabulary(), (1,), None),
        ):
            model = ScriptedModel(room, script=reading(vocabulary, prompt))
            writer = self.add(
                model, vocabulary, name=name, fingerprint=fingerprints[name], pace=pace(1)
            )
            self.decoders[name] = Handover(kind(writer), fingerprints)

    def specialists(self, topics=None):
        return SpecialistDecoder(
            self.decoders["main"], [self.decoders["other"]], topics or BySum(), ""
        )

    def start(self, decoder, prompts=None):
        prompts = {"other": (7, 7, 7)} if prompts is None else prompts
        sequence = Sequence((1,), Settings(temperature=0), 0, 200, lead="main", prompts=prompts)
        return self.restore(sequence, decoder=decoder)

    def parts(self, decoder, prompts=None):
        job = self.start(decoder, prompts)
        self.finish()
        return parts_of(job)


def parts_of(job):
    assert result(job).text == TEXT
    texts = [event for event in events(job) if isinstance(event, Text)]
    runs = groupby(texts, lambda event: event.model)
    return [(model, "".join(event.text for event in run)) for model, run in runs]


PARTS = [
    ("main", "Once a fox né ran."),
    ("other", " Sum: 3.5 and 4.5 is 8.\nSum again 🎉 done."),
    ("main", " Then it slept. Once a fox ran."),
]


@pytest.mark.parametrize("kind", [PlainDecoder, SpeculativeDecoder])
def test_a_specialist_takes_over_and_hands_back_at_the_ends_of_sentences(kind):
    duet, topics = Duet(kind), BySum()
    assert duet.parts(duet.specialists(topics)) == PARTS
    assert [text[-3:] for text in dict.fromkeys(topics.asked)] == [
        "",
        "an.",
        "um:",
        "8.\n",
        "ne.",
        "pt.",
    ]


def test_a_restored_answer_has_the_same_writers_from_any_point():
    duet = Duet()
    job, copies = duet.start(duet.specialists()), []
    while duet.engine.step():
        copies.append(job.sequence.copy())
    for sequence in copies[::5]:
        restored = duet.restore(sequence, decoder=duet.specialists())
        duet.finish()
        assert parts_of(restored) == PARTS


def test_the_general_model_stands_in_for_a_specialist_without_a_prompt_or_room():
    duet = Duet()
    assert duet.parts(duet.specialists(), prompts={}) == [("main", TEXT)]
    duet = Duet(capacity=Capacity(31, 31))
    assert duet.parts(duet.specialists())[1] == ("other", " Sum: 3.5")


def test_a_rule_is_asked_for_each_word_when_tokenizers_differ():
    duet, steps = Duet(), []

    def alternate(step):
        steps.append(step)
        return "main" if step.writer == "other" else 0

    parts = duet.parts(RoutedDecoder(duet.decoders, alternate, by_word=True))
    assert [text.strip() for _, text in parts if text.strip()] == TEXT.split()
    assert steps[1].text == "Once" and (steps[1].position, steps[1].proposal) == (4, " ")
    assert steps[1].models == ("other", "main") and steps[1].confidence == pytest.approx(1)


@pytest.mark.parametrize(
    ("route", "message"),
    [
        (lambda _: "nobody", "returned 'nobody'"),
        (lambda _: 2, "returned 2"),
        (lambda _: 1 / 0, "raised"),
    ],
)
def test_a_faulty_rule_fails_its_own_answer(route, message):
    duet = Duet()
    job = duet.start(RoutedDecoder(duet.decoders, route, by_word=True))
    assert duet.parts(duet.specialists()) == PARTS
    error = events(job)[-1].error
    assert isinstance(error, SettingsError) and message in str(error)

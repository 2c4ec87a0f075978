"""A drafter that writes bytes guesses for a model that writes words, and the other way round."""

import re
from dataclasses import replace

import numpy as np
import pytest

from support.pairs import pace
from support.scripted import END_TOKEN, SIZE, ByteVocabulary, Rig, ScriptedModel, result
from tenuto.decoding.drafters.other_tokenizer import OtherTokenizer
from tenuto.decoding.speculative import SpeculativeDecoder

TEXT = "Q: Zoë paid 1234 for the tea, and then the rest.\n\nNothing more was due."
WORDS = [" paid", " for", " the", " then", " tea", "123", ".\n\n", "ë", " more", " was"]
FIRST_WORD = 1  # they take the ids of control characters


class Words(ByteVocabulary):
    def __init__(self):
        super().__init__()
        ids = [n for n in range(FIRST_WORD, 32) if n != ord("\n")]
        self._ids = dict(zip((word.encode() for word in WORDS), ids, strict=False))
        pieces, plain = {n: word for word, n in self._ids.items()}, self.piece
        self.piece = lambda token: pieces.get(token) or plain(token)

    def encode_continuation(self, text):
        words = b"|".join(map(re.escape, sorted(self._ids, key=len, reverse=True)))
        parts = re.findall(words + b"|.", text.encode(), re.DOTALL)
        return [self._ids.get(part, part[0]) for part in parts]


def knowing(vocabulary, text):
    """A model that goes on with `text`, from any start of it, and else writes question marks."""

    def script(seen):
        so_far, whole = b"".join(map(vocabulary.piece, seen)), text.encode()
        rest = whole[len(so_far) :] if whole.startswith(so_far) else b"?"
        tokens = list(rest) if rest[:1] >= b"\x80" and type(vocabulary) is ByteVocabulary else None
        tokens = tokens or vocabulary.encode_continuation(rest.decode(errors="replace"))
        return 100.0 * (np.arange(SIZE) == (tokens or [END_TOKEN])[0])

    return ScriptedModel(script=script)


def answer(large_words, drafted_text):
    rig, vocabularies = Rig(), [Words(), ByteVocabulary()][:: 1 if large_words else -1]
    for vocabulary in vocabularies:
        vocabulary.wants_bos, vocabulary.bos = False, None
    large = rig.add(knowing(vocabularies[0], TEXT), vocabularies[0], pace=pace(1))
    small = rig.add(knowing(vocabularies[1], drafted_text), vocabularies[1], pace=pace(0.001))
    decoder = SpeculativeDecoder(large, replace(small, assists=True, fingerprint="other"))
    decoder.drafters = [one for one in decoder.drafters if isinstance(one, OtherTokenizer)]
    job = rig.submit(b"Q:", 200, decoder=decoder, temperature=0)
    rig.finish()
    return result(job), len(large.model.steps)


@pytest.mark.parametrize("large_words", [True, False])
def test_a_drafter_that_knows_the_text_spares_most_steps(large_words):
    written, steps = answer(large_words, TEXT)
    assert written.text == TEXT[2:] and steps <= len(written.tokens) / 3


@pytest.mark.parametrize("large_words", [True, False])
def test_one_that_goes_wrong_changes_nothing(large_words):
    written, _ = answer(large_words, TEXT.replace("1234", "1299"))
    assert written.text == TEXT[2:]
    assert 0 < written.timings.draft_n_accepted < written.timings.draft_n


def test_one_that_computes_nan_is_given_up():
    rig, vocabulary = Rig(), Words()
    vocabulary.wants_bos, vocabulary.bos = False, None
    large = rig.add(knowing(vocabulary, TEXT), vocabulary, pace=pace(1))
    broken = ScriptedModel(script=lambda _: np.full(SIZE, np.nan))
    small = rig.add(broken, vocabulary, pace=pace(0.001), assists=True, fingerprint="other")
    job = rig.submit(b"Q:", 200, decoder=SpeculativeDecoder(large, small), temperature=0)
    rig.finish()
    assert result(job).text == TEXT[2:] and 0 < len(broken.steps) < 4

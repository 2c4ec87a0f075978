"""Which models' token ids mean the same."""

import hashlib
import json
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from tenuto import __version__
from tenuto.backend.vocabulary import LlamaVocabulary, read_vocabulary
from tenuto.core.errors import UnsupportedModelError
from tenuto.core.memo import remembered
from tenuto.formats.header import Header

_SAMPLE_STEP = 16
UNPADDED = 4096  # a family's vocabularies agree up to a multiple of this
_known: WeakKeyDictionary[LlamaVocabulary, str] = WeakKeyDictionary()


def fingerprint_of(vocabulary: LlamaVocabulary) -> str:
    """Equal for models whose token ids mean the same."""
    if vocabulary not in _known:
        end = vocabulary.size // UNPADDED * UNPADDED
        sample = range(0, end, _SAMPLE_STEP) if end else range(vocabulary.size)
        facts = [*map(vocabulary.spelling, sample), sorted(vocabulary.end_tokens)]
        _known[vocabulary] = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    return _known[vocabulary]


def read_fingerprint(header: Header) -> str:
    """Without the weights, of a file that has passed its trial."""

    def read() -> str:
        with read_vocabulary(header) as vocabulary:
            return fingerprint_of(vocabulary)

    return str(remembered(["fingerprint", __version__], [header.paths[0].stat()], read))


def check_can_draft(name: str, fingerprint: Hashable, of_main: Hashable) -> None:
    if fingerprint != of_main:
        raise UnsupportedModelError(
            f"{name} has another tokenizer, so it cannot make drafts for this model. "
            "Choose a smaller model of the same family, or ngram."
        )

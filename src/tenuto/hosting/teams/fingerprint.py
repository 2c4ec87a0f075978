"""Which models' token ids mean the same."""

import hashlib
import json
from weakref import WeakKeyDictionary

from tenuto.backend.vocabulary import LlamaVocabulary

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

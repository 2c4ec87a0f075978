"""What tests need to know of a tool-call dialect."""

import re

from tenuto.text.dialects.pattern import TAG


def markers_of(dialect):
    """What a vocabulary may have as control tokens."""
    return tuple(dict.fromkeys(re.findall(TAG, "\0".join(dialect.texts))))

"""How an image stands in a list of tokens.

An encoder turns each tile of an image into vectors, which the model reads in place of tokens. Each
has a negative id, from a hash of the image and the encoder. So whatever compares tokens compares
images too. A tile is only ever reused whole, which makes all its ids one long hash.
"""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

_LEAST = 2**30  # in size, so that no vocabulary has room for one


def tile_tokens(identity: bytes, count: int) -> tuple[int, ...]:
    """All but the last are odd."""
    hashes = array("I", hashlib.shake_256(identity).digest(4 * count))
    return tuple(
        -(_LEAST + bits % _LEAST // 2 * 2 + (n < count)) for n, bits in enumerate(hashes, 1)
    )


def whole(tokens: Sequence[int], length: int) -> int:
    """`length`, or the start of the tile that it would cut."""
    while 0 < length <= len(tokens) and tokens[length - 1] < 0 and tokens[length - 1] % 2:
        length -= 1
    return length


def tiles_in(tokens: Sequence[int]) -> Iterator[range]:
    for stop, token in enumerate(tokens, 1) if min(tokens, default=0) < 0 else ():
        if token < 0 and not token % 2:
            yield range(whole(tokens, stop - 1), stop)

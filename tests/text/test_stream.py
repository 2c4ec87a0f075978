import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenuto.text.answer import TextStream


def streamed(pieces, *stop):
    stream = TextStream(stop)
    return [*map(stream.feed, pieces), stream.feed(b"", final=True)], stream.stopped


@pytest.mark.parametrize(
    ("pieces", "stop", "texts", "stopped"),
    [
        ([b"\xf0", b"\x9f", b"\x8e", b"\x89"], (), ["", "", "", "🎉", ""], False),
        ([b"a\xf0", b"\x9f"], (), ["a", "", "\ufffd"], False),
        ([b"N O", b" P", b" Q", b" R"], ("O P Q",), ["N ", "", "", "", ""], True),
        ([b"?\n"], ("\n",), ["?", ""], True),
        ([b" Alice", b"!"], ("Alice:",), [" ", "Alice!", ""], False),
        ([b" Alice"], ("Alice:",), [" ", "Alice"], False),
        ([b"abcd"], ("abcd", "bc"), ["a", ""], True),
    ],
)
def test_text_is_released_as_soon_as_it_is_certain(pieces, stop, texts, stopped):
    assert streamed(pieces, *stop) == (texts, stopped)


@given(
    pieces=st.lists(st.lists(st.sampled_from(b"ab\xc3\xa9"), max_size=4).map(bytes)),
    stop=st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_any_split_gives_the_text_before_the_first_stop(pieces, stop):
    whole = b"".join(pieces).decode(errors="replace")
    prefixes = [whole[:end] for end in range(len(whole) + 1)]
    cuts = [p[: -len(s)] for p in prefixes for s in sorted(stop, key=len)[::-1] if p.endswith(s)]
    texts, stopped = streamed(pieces, *stop)
    assert ("".join(texts), stopped) == ((cuts[0], True) if cuts else (whole, False))

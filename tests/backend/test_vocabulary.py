from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.vocabularies import CONTROL, USER_DEFINED, small_vocabulary, spelled

KINDS = pytest.mark.parametrize(("kind", "prefix"), [("sentencepiece", " "), ("bpe", "")])
FRAGMENTS = [*CONTROL, "<think>", "</think>", "<unk>", "<", "|", ">", "the", " ", "\n", "🎉", "\0"]


def test_markers_are_control_tokens_and_bracketed_additions_other_than_html():
    assert set(small_vocabulary().markers) == {"<unk>", *CONTROL, "<think>", "</think>"}


def test_end_tokens():
    vocabulary = small_vocabulary()
    ends = {vocabulary.spelling(token) for token in vocabulary.end_tokens}
    assert ends == {"</s>", "<|im_end|>", "<|endoftext|>"}


def test_a_control_token_has_no_piece_and_an_added_one_has_its_text():
    vocabulary = small_vocabulary("bpe")
    assert vocabulary.piece(vocabulary.markers["<|im_end|>"]) == b""
    for text in USER_DEFINED:
        (token,) = vocabulary.encode(text, markers=True)
        assert vocabulary.piece(token) == text.encode()


def test_a_token_out_of_range_raises_instead_of_ending_the_process():
    vocabulary = small_vocabulary()
    for token in (-1, vocabulary.size):
        with pytest.raises(IndexError):
            vocabulary.piece(token)


def test_markers_are_parsed_on_request_and_no_bos_is_added():
    vocabulary = small_vocabulary("bpe")
    tokens = vocabulary.encode("a<|im_end|></think>", markers=True)
    assert spelled(vocabulary, tokens) == "a«<|im_end|>»«</think>»"


@KINDS
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), min_size=1))
def test_plain_text_holds_no_marker_and_loses_nothing(kind, prefix, fragments):
    vocabulary, text = small_vocabulary(kind), "".join(fragments)
    assert spelled(vocabulary, vocabulary.encode(text, markers=False)) == prefix + text


def test_threads_share_a_vocabulary():
    vocabulary = small_vocabulary()
    texts = [f"the {'</think> is ' * count}" for count in range(64)]

    def encode(text):
        return vocabulary.encode(text, markers=False)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, texts)) == list(map(encode, texts))

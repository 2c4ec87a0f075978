from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.vocabularies import CONTROL, USER_DEFINED, small_vocabulary, spelled
from tenuto.backend.vocabulary import LlamaVocabulary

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


TOKENIZERS = pytest.mark.parametrize(
    ("kind", "name"), [("sentencepiece", "small"), ("sentencepiece", "phi-3"), ("bpe", "small")]
)


@TOKENIZERS
@given(
    st.lists(st.sampled_from([*FRAGMENTS, "<table>", "\t", "\t\t", "w" * 60]), max_size=40),
    st.integers(1, 3),
    st.booleans(),
)
def test_batches_change_no_token(kind, name, parts, size, markers):
    vocabulary, text = small_vocabulary(kind, name=name), "".join(parts)
    with mock.patch("tenuto.backend.vocabulary._BATCH", 10**9):
        whole = vocabulary.encode(text, markers=markers)
    with mock.patch("tenuto.backend.vocabulary._BATCH", size):
        assert vocabulary.encode(text, markers=markers) == whole


@pytest.mark.parametrize(
    ("unit", "markers"),
    [("<s> a", True), ("<think>a", False), ("<table>", False), ("\t\ta", False)],
)
def test_libllama_never_gets_many_special_tokens_at_once(unit, markers):
    vocabulary = small_vocabulary()
    with mock.patch.object(vocabulary, "_tokenize_whole", wraps=vocabulary._tokenize_whole) as spy:
        vocabulary.encode(unit * 2000, markers=markers)
    assert max(len(call.args[0]) for call in spy.call_args_list) < 300 * len(unit)


@pytest.mark.parametrize("key", ["pre", "normalizer.nfc"])
def test_qwens_text_is_composed_and_its_markers_are_found_before_that(key):
    plain = small_vocabulary("bpe")
    qwens = LlamaVocabulary(plain._pointer, {f"tokenizer.ggml.{key}": key != "pre" or "qwen2"})
    typed = "e\u0301<|im_end|>\u0338"  # NFC would join > and that stroke
    assert spelled(qwens, qwens.encode(typed, markers=True)) == "é«<|im_end|>»\u0338"
    assert spelled(plain, plain.encode(typed, markers=False)) == typed

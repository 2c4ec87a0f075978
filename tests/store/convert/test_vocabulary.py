"""Tokenizers, special tokens, chat templates and recommended sampling reach libllama."""

import io
import json

import pytest
from gguf import TokenType
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from support.checkpoints import BYTE_LEVEL, CHAT_TEMPLATE, write_checkpoint
from tenuto.core.errors import ModelFileError, UnsupportedModelError

HELLO, SPACE_W, TWELVE, END_OF_TEXT, IM_START, IM_END = range(259, 265)
PROSE = ["the quick brown fox jumps over the lazy dog", "then the other dogs bark at the foxes"]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path, vocab_size=320)


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}


def edit_model(checkpoint, **changes):
    model = json.loads((checkpoint.folder / "tokenizer.json").read_text())["model"]
    checkpoint.edit("tokenizer.json", model=model | changes)


def use_sentencepiece(checkpoint):
    proto = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE),
        model_writer=proto,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
    )
    (checkpoint.folder / "tokenizer.model").write_bytes(proto.getvalue())
    (checkpoint.folder / "tokenizer.json").unlink()
    checkpoint.edit("tokenizer_config.json", bos_token={"content": "<s>"}, eos_token="</s>")
    return SentencePieceProcessor(model_proto=proto.getvalue())


def test_byte_level_tokens(checkpoint, converted):
    model = converted(checkpoint)
    assert model.tokenize("<|im_start|>hello wé") == [IM_START, HELLO, SPACE_W, *"é".encode()]
    assert model["tokenizer.ggml.token_type"][IM_END:][:2] == [TokenType.CONTROL, TokenType.UNUSED]


def test_merges_may_be_pairs(checkpoint, converted):
    edit_model(checkpoint, merges=[["1", "2"]])
    assert converted(checkpoint).tokenize("he12") == [*b"he", TWELVE]


@pytest.mark.parametrize(
    ("rule", "name", "tokens"),
    [
        (BYTE_LEVEL, "gpt-2", [*b"00", TWELVE, TWELVE]),
        (split_by(WORDS.replace("NUMBER", r"\p{N}")), "qwen2", [*b"001212"]),
        (split_by(WORDS.replace("NUMBER", r"\p{N}{1,3}")), "dbrx", [*b"0012", TWELVE]),
        (
            {
                "type": "Sequence",
                "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL],
            },
            "smollm",
            [*b"001212"],
        ),
    ],
)
def test_the_splitting_rule_is_recognised(checkpoint, converted, rule, name, tokens):
    checkpoint.edit("tokenizer.json", pre_tokenizer=rule)
    model = converted(checkpoint)
    assert (model["tokenizer.ggml.pre"], model.tokenize("001212")) == (name, tokens)


def test_llama3_takes_whole_words_and_starts_with_bos(checkpoint, converted):
    start = {"type": "TemplateProcessing", "single": [{"SpecialToken": {}}, {"Sequence": {}}]}
    checkpoint.edit(
        "tokenizer.json",
        pre_tokenizer=split_by(WORDS.replace("NUMBER", r"\p{N}{1,3}")),
        post_processor={"type": "Sequence", "processors": [BYTE_LEVEL, start]},
    )
    edit_model(checkpoint, ignore_merges=True, merges=["1 2"])
    assert converted(checkpoint).tokenize("hello") == [END_OF_TEXT, HELLO]


def test_granite_isolates_digits_without_saying_so(checkpoint, converted):
    edit_model(checkpoint, vocab={"a": 0, "b": 1, "ab": 2, "1": 3, "Ċ": 4}, merges=["a b"])
    assert converted(checkpoint)["tokenizer.ggml.pre"] == "refact"


def test_qwens_normalizer_is_accepted_and_recorded(checkpoint, converted):
    checkpoint.edit("tokenizer.json", normalizer={"type": "NFC"})
    assert converted(checkpoint)["tokenizer.ggml.normalizer.nfc"] is True


def test_sentencepiece_tokens(checkpoint, converted):
    pieces = use_sentencepiece(checkpoint)
    text = "the  lazy foxes bark\nat 2 naïve dogs"
    assert converted(checkpoint).tokenize(text) == pieces.encode(text, add_bos=True)


def test_sentencepiece_saved_as_merges_keeps_their_order(checkpoint, converted):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *"▁abc", "ab", "bc"]
    vocab = {text: i for i, text in enumerate(tokens)}
    edit_model(checkpoint, byte_fallback=True, vocab=vocab, merges=["b c", "a b"])
    checkpoint.edit("tokenizer.json", added_tokens=[])
    found = [tokens[i] for i in converted(checkpoint).tokenize("abc!")]
    assert found == ["<s>", "▁", "a", "bc", "<0x21>"]


def test_phi3_drops_spaces_after_special_tokens(tmp_path, converted):
    checkpoint = write_checkpoint(tmp_path, "Phi3", vocab_size=320)
    use_sentencepiece(checkpoint)
    checkpoint.edit("added_tokens.json", **{"<|endoftext|>": 310, "<|user|>": 311})
    model = converted(checkpoint)
    assert model.tokenize("<|user|>\nthe") == model.tokenize("<|user|>the")
    assert 311 in model.tokenize("<|user|>")


def test_all_end_tokens_end_an_answer(checkpoint, converted):
    checkpoint.edit("generation_config.json", eos_token_id=[HELLO, IM_END, TWELVE, 9999])
    model = converted(checkpoint)
    assert model["tokenizer.ggml.eos_token_id"] == IM_END
    assert [model.ends_answer(i) for i in (HELLO, TWELVE, SPACE_W)] == [True, True, False]


def test_a_template_file_wins_over_the_tokenizers(checkpoint, converted):
    assert converted(checkpoint)["tokenizer.chat_template"] == CHAT_TEMPLATE
    (checkpoint.folder / "chat_template.jinja").write_text("{{ messages }}")
    assert converted(checkpoint)["tokenizer.chat_template"] == "{{ messages }}"


def test_named_templates(checkpoint, converted):
    templates = [{"name": "tool use", "template": "T"}, {"name": "default", "template": "D"}]
    checkpoint.edit("tokenizer_config.json", chat_template=templates)
    model = converted(checkpoint)
    assert model["tokenizer.chat_template"] == "D"
    assert model["tokenizer.chat_template.tool_use"] == "T"


def test_recommended_sampling(checkpoint, converted):
    checkpoint.edit(
        "generation_config.json", temperature=1, top_k=20, top_p="high", repetition_penalty=1.25
    )
    model = converted(checkpoint)
    keys = ["temp", "top_k", "top_p", "penalty_repeat"]
    assert [model[f"general.sampling.{key}"] for key in keys] == [1.0, 20, None, 1.25]


@pytest.mark.parametrize(
    "changes",
    [
        {"pre_tokenizer": split_by(r"\w+")},
        {"pre_tokenizer": {"type": "Whitespace"}},
        {"pre_tokenizer": None},
        {"normalizer": {"type": "Lowercase"}},
        {"model": {"type": "WordPiece"}},
    ],
)
def test_an_unknown_tokenizer_is_refused(checkpoint, converted, changes):
    checkpoint.edit("tokenizer.json", **changes)
    with pytest.raises(UnsupportedModelError, match=r"tokenizer.*GGUF build"):
        converted(checkpoint)


def test_a_damaged_sentencepiece_model_is_refused(checkpoint, converted):
    (checkpoint.folder / "tokenizer.json").unlink()
    (checkpoint.folder / "tokenizer.model").write_text("<html>Not found</html>")
    with pytest.raises(ModelFileError, match="damaged"):
        converted(checkpoint)

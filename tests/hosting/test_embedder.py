import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import tenuto
from support.checkpoints import WORD_PIECES, write_bert
from support.servers import FileServer, Hub
from support.tiny import write_tiny
from tenuto.backend import embedding
from tenuto.core import compute_lock
from tenuto.core.errors import EngineError, ModelFileError, SettingsError, UnsupportedModelError
from tenuto.store import Store, convert

TEXTS = ["hello world", "", "a b c!", "x " * 100]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    checkpoint = write_bert(folder / "checkpoint")
    convert.convert(checkpoint.folder, folder / "bert.gguf", None, lambda event: None)
    with tenuto.load_embedder(folder / "bert.gguf", threads=1) as model:
        yield model, checkpoint


@pytest.fixture
def model(bert):
    return bert[0]


def ids(*pieces):
    return [WORD_PIECES.index(piece) for piece in ("[CLS]", *pieces, "[SEP]")]


def reference_states(weights, tokens, heads=4):
    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    word, position, kind = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x = norm(word[tokens] + position[: len(tokens)] + kind[0], "embeddings")
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (
            dense(x, f"{layer}.attention.self.{name}").reshape(len(x), heads, -1).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1]))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        inner = dense(x, f"{layer}.intermediate.dense")
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + dense(inner, f"{layer}.output.dense"), f"{layer}.output")
    return x


def unit(vector):
    return vector / np.linalg.norm(vector)


def test_vectors_are_those_of_the_checkpoint(bert):
    model, checkpoint = bert
    expected = [ids("hello", "world"), ids(), ids("a", "b", "c", "!"), ids(*"x" * 46)]
    result = model.embed(TEXTS, truncate=True)
    assert (result.tokens, result.truncated) == (sum(map(len, expected)), 1)
    assert (model.context, model.dimensions, result.vectors.dtype) == (48, 64, np.float32)
    for vector, tokens in zip(result.vectors, expected, strict=True):
        assert vector @ unit(reference_states(checkpoint.weights, tokens).mean(0)) > 0.99999


def test_all_of_a_long_text_counts_by_its_length(bert):
    model, checkpoint = bert
    windows = [ids(*"x" * 46), ids(*"a" * 46), ids(*"b" * 9)]
    means = [unit(reference_states(checkpoint.weights, window).mean(0)) for window in windows]
    expected = np.average(means, axis=0, weights=[46, 46, 9])
    text = "x " * 46 + "a " * 46 + "b " * 9
    result = model.embed(["hello", text, ids(*text.split()), "x " * 101])
    assert (result.tokens, result.truncated) == (3 + 3 * 107, 0)
    assert result.vectors[1:3] == pytest.approx(np.array([unit(expected)] * 2), abs=2e-3)
    assert result.vectors[1] != pytest.approx(result.vectors[3], abs=2e-2)
    assert model.embed(text, dimensions=5).vectors[0] == pytest.approx(unit(expected[:5]), abs=5e-3)


@pytest.mark.parametrize("truncate", [None, True, False])
def test_no_amount_of_white_space_hides_a_word(model, truncate):
    result = model.embed(" " * 50_000 + "hello", truncate=truncate)
    assert np.array_equal(result.vectors, model.embed("hello").vectors) and not result.truncated


def test_a_text_is_tokenized_in_parts_as_it_is_needed(model, monkeypatch):
    def counted(part, **how):
        sizes.append(len(part))
        return encode(part, **how)

    cancel, sizes, encode = threading.Event(), [], model._tokenizer.encode
    monkeypatch.setattr(model._tokenizer, "encode", counted)
    monkeypatch.setattr(compute_lock, "held", lambda rest: cancel.set() or nullcontext())
    with pytest.raises(EngineError, match="cancelled"):
        model.embed("<" * 8_000_000, cancel=cancel)
    assert len(sizes) == 1 and sizes[0] < 10_000


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_parts_give_the_tokens_of_the_whole(model, tmp_path, monkeypatch, kind):
    if kind == "llama":
        path = write_tiny(tmp_path / "last.gguf", keys={"llama.pooling_type": 3})
        model = tenuto.load_embedder(path, threads=1)
    words = np.random.default_rng(0).choice(["hello", "worlds", "a!", "\n b", " c", "京"], 300)
    whole = model.embed(" ".join(words))
    monkeypatch.setattr("tenuto.backend.embedding_tokens.PART_CHARACTERS", 40)
    assert np.array_equal(model.embed(" ".join(words)).vectors, whole.vectors)


def test_a_model_from_the_hub_keeps_its_pooling(tmp_path, monkeypatch):
    checkpoint = write_bert(tmp_path / "bert", pooling="cls_token")
    paths = filter(lambda path: path.is_file(), checkpoint.folder.rglob("*"))
    files = {path.relative_to(checkpoint.folder).as_posix(): path.read_bytes() for path in paths}
    with FileServer() as storage, Hub(storage) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_somebody")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        hub.publish("org/bert", files)
        with tenuto.load_embedder("org/bert", threads=1) as model:
            vector = model.embed("hello").vectors[0]
    assert vector @ unit(reference_states(checkpoint.weights, ids("hello"))[0]) > 0.99999


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("HÉllo,\tworlds!", ["hello", "[UNK]", "world", "##s", "!"]),
        ("한", ["ᄒ", "##ᅡ", "##ᆫ"]),
        ("a京b", ["a", "京", "b"]),
        ("hel\u200blo\0 a😀 \ud800", ["hello", "[UNK]"]),
        ("a" * 101, ["[UNK]"]),
        ("[SEP]", ["[", "s", "##e", "##p", "]"]),
    ],
)
def test_a_text_is_split_as_bert_splits_it(model, text, pieces):
    assert np.array_equal(model.embed(text).vectors, model.embed([ids(*pieces)]).vectors)


def test_a_cut_vector_has_length_one(model):
    whole, cut = (model.embed("hello", dimensions=n).vectors[0] for n in (None, 5))
    assert cut == pytest.approx(unit(whole[:5]))
    assert model.embed([]).vectors.shape == (0, 64)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", "x " * 47], {"truncate": False}, "text 1 has over 48"),
        ("a", {"dimensions": 65}, "from 1 to 64"),
        ([[5, 6]], {}, "check_embedding_ctx_length"),
        ([[2, 9999, 3]], {}, "not token ids"),
        ([[2, -1, 3]], {}, "not token ids"),
        ([[]], {}, "not token ids"),
        ([None], {}, "a text or a list"),
        (b"a", {}, "a text or a list"),
    ],
)
def test_bad_input(model, texts, options, message):
    with pytest.raises(SettingsError, match=message):
        model.embed(texts, **options)


def test_threads_share_a_model(model):
    batches = [[f"{letter} " * (i % 7) for i in range(80)] for letter in "abcd"]
    with ThreadPoolExecutor(4) as pool:
        for texts, result in zip(batches, list(pool.map(model.embed, batches)), strict=True):
            alone = np.array([model.embed(text).vectors[0] for text in texts[:7]])
            assert result.vectors == pytest.approx(alone[np.arange(80) % 7], abs=2e-3)


def test_a_call_can_be_cancelled_between_steps(model, monkeypatch):
    cancel, held, steps = threading.Event(), compute_lock.held, []
    monkeypatch.setattr(compute_lock, "held", lambda rest: steps.append(cancel.set()) or held(rest))
    with pytest.raises(EngineError, match="cancelled"):
        model.embed(["x " * 40] * 5, cancel=cancel)
    assert len(steps) == 1


def test_a_long_step_lets_others_compute_and_can_be_interrupted(bert, monkeypatch):
    def other_model():
        with compute_lock.held(lambda: None):
            computed.set()

    def check(cancel):
        if stepping:
            threading.Thread(target=other_model, daemon=True).start()
            assert computed.wait(10)
            raise KeyboardInterrupt

    model, computed, stepping, text = bert[0], threading.Event(), [], "a b " * 23
    expected, decode = model.embed(text).vectors, model._model.decode
    monkeypatch.setattr(embedding, "_BREAK_SECONDS", 0)
    monkeypatch.setattr(model._model, "_shape", replace(model._shape, step_tokens=8))
    assert model.embed(text).vectors == pytest.approx(expected, abs=1e-6)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model._model, "decode", lambda *given: stepping.append(1) or decode(*given))
        patch.setattr(model, "_check_wanted", check)
        model.embed(text)
    assert model.embed(text).vectors == pytest.approx(expected, abs=1e-6)


def test_a_causal_model_reads_a_long_text_in_steps(tmp_path, monkeypatch):
    path = write_tiny(tmp_path / "last.gguf", kind="F32", keys={"llama.pooling_type": 3})
    texts = ["The last token has seen all. " * 5, "one", "", "two"]
    with tenuto.load_embedder(path, threads=1) as model:
        at_once = np.array([model.embed(text).vectors[0] for text in texts])
    with pytest.raises(EngineError, match="closed"):
        model.embed("a")
    monkeypatch.setattr(embedding, "_STEP_WORK", 0)
    with tenuto.load_embedder(path, threads=1) as model:
        assert model.embed(texts).vectors == pytest.approx(at_once, abs=2e-3)
    assert at_once[1] @ at_once[3] < 0.99


def test_a_model_that_cannot_embed(tiny, tmp_path):
    with pytest.raises(UnsupportedModelError, match="not an embedding model"):
        tenuto.load_embedder(tiny())
    keys = {"llama.pooling_type": 3, "llama.attention.head_count_kv": 0}
    with pytest.raises(ModelFileError):
        tenuto.load_embedder(write_tiny(tmp_path / "bad.gguf", keys=keys))


@pytest.mark.parametrize(
    ("file", "content", "error", "message"),
    [
        ("1_Pooling/config.json", {}, UnsupportedModelError, "how to embed"),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, UnsupportedModelError, "pooling 'max'"),
        ("modules.json", [{"type": "models.Dense"}], UnsupportedModelError, "Dense module"),
        ("modules.json", [1], ModelFileError, "damaged"),
        (
            "tokenizer.json",
            {"model": {}, "normalizer": None},
            UnsupportedModelError,
            "other than BERT",
        ),
        ("tokenizer.json", {"model": 1}, ModelFileError, "damaged"),
    ],
)
def test_a_checkpoint_that_would_give_other_vectors(tmp_path, file, content, error, message):
    folder = write_bert(tmp_path / "bert").folder
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(error, match=message):
        Store().pull(folder)


@pytest.mark.real
def test_all_minilm_gives_the_vectors_of_transformers(kept_home):
    beginnings = {
        "The quick brown fox jumps over the lazy dog.": [
            0.0439,
            0.0589,
            0.0482,
            0.0775,
            0.0267,
            -0.0376,
        ],
        "": [-0.1188, 0.0483, -0.0025, -0.011, 0.052, 0.0103],
        "안녕하세요, 오늘 날씨가 좋네요": [-0.0232, 0.0869, 0.0636, -0.0112, -0.0592, -0.0648],
        "नमस्ते दुनिया, यह हिंदी है": [0.0211, 0.0499, 0.0371, -0.0174, -0.0488, 0.0092],
        "Tiếng Việt rất hay": [0.0191, 0.0262, -0.0138, -0.0572, -0.0381, 0.0191],
    }
    entry = Store(kept_home).resolve("sentence-transformers/all-MiniLM-L6-v2")
    with tenuto.Embedder(entry) as model:
        vectors = model.embed(list(beginnings)).vectors
    assert vectors[:, :6] == pytest.approx(np.array(list(beginnings.values())), abs=1e-3)

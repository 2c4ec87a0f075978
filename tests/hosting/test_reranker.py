"""Cross-encoders, and the embedding models that are not BERT."""

import numpy as np
import pytest

import tenuto
from support.encoders import DOCUMENTS, QUERY, write_encoder
from tenuto.core.errors import SettingsError, UnsupportedModelError
from tenuto.store import convert


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    checkpoint = write_encoder(folder / "checkpoint", "bert-reranker")[0]
    convert.convert(checkpoint.folder, folder / "reranker.gguf", None, lambda event: None)
    return folder / "reranker.gguf"


@pytest.fixture(scope="module")
def model(path):
    with tenuto.load_reranker(path, threads=1) as loaded:
        yield loaded


def scores(model, documents, **options):
    return [score for _, score in sorted(model.rerank(QUERY, documents, **options).results)]


@pytest.mark.parametrize("name", ["bert-reranker", "roberta-reranker"])
@pytest.mark.parametrize("is_raw", [False, True])
def test_scores_are_those_of_sentence_transformers(tmp_path, name, is_raw):
    checkpoint, logits = write_encoder(tmp_path, name)
    if is_raw:
        identity = "torch.nn.modules.linear.Identity"
        checkpoint.edit("config.json", sbert_ce_default_activation_function=identity)
    expected = np.array(logits) if is_raw else 1 / (1 + np.exp(-np.array(logits)))
    with tenuto.load_reranker(tmp_path) as model:
        np.testing.assert_allclose(scores(model, DOCUMENTS), expected, atol=3e-3)
        best = model.rerank(QUERY, DOCUMENTS, top_n=2).results
    assert [one.index for one in best] == list(np.argsort(-expected)[:2])


@pytest.mark.parametrize("name", ["roberta", "nomic"])
def test_vectors_are_those_of_transformers(tmp_path, name):
    expected = write_encoder(tmp_path, name)[1]
    with tenuto.load_embedder(tmp_path) as model:
        np.testing.assert_allclose(model.embed(DOCUMENTS).vectors, expected, atol=1e-3)
        assert name == "nomic" or model.embed("a\x85b").tokens == model.embed("a b").tokens


def test_a_score_does_not_depend_on_the_other_documents(model):
    random = np.random.default_rng(0)
    documents = [" ".join(random.choice(list("abcxyz"), n)) for n in random.integers(0, 90, 80)]
    assert model.exact
    assert scores(model, documents) == [scores(model, [one])[0] for one in documents]


def test_a_long_document_gets_its_best_windows_score(model):
    room = model.context - 5
    windows = [f"{letter} " * room for letter in "abc"]
    alone = scores(model, windows)
    worst_first = "".join(window for _, window in sorted(zip(alone, windows, strict=True)))
    assert scores(model, [worst_first]) == [max(alone)]
    assert scores(model, [worst_first], truncate=True) == [min(alone)]
    with pytest.raises(tenuto.TenutoError, match=str(model.context)):
        model.rerank(QUERY, [worst_first], truncate=False)


def test_a_separator_in_a_text_stays_text(model):
    assert model.rerank(QUERY, ["[SEP]"]).tokens == model.rerank(QUERY, ["[ sep ]"]).tokens


@pytest.mark.parametrize(
    ("query", "documents", "options", "words"),
    [
        (QUERY, "one text", {}, "a list of texts"),
        (QUERY, [None], {}, "a list of texts"),
        (None, DOCUMENTS, {}, "query"),
        (QUERY, DOCUMENTS, {"top_n": -1}, "top_n"),
        ("a " * 64, DOCUMENTS, {}, "Shorten it"),
    ],
)
def test_bad_input_is_named(model, query, documents, options, words):
    with pytest.raises(SettingsError, match=words):
        model.rerank(query, documents, **options)


def test_each_kind_of_model_points_to_its_loader(model, path, tiny):
    assert model.rerank(QUERY, []).results == ()
    for load in (tenuto.load, tenuto.load_embedder):
        with pytest.raises(UnsupportedModelError, match="load_reranker"):
            load(path)
    with pytest.raises(UnsupportedModelError, match="not a reranker"):
        tenuto.load_reranker(tiny())

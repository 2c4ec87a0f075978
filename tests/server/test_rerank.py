import pytest
from llama_index.core.schema import NodeWithScore, TextNode

import tenuto
from support.encoders import DOCUMENTS, QUERY, write_encoder
from tenuto.integrations.llamaindex import TenutoRerank
from tenuto.store import Store

ASK = {"model": "ranker", "query": QUERY, "documents": DOCUMENTS}


@pytest.fixture
def expected(tmp_path):
    Store().pull(write_encoder(tmp_path / "ranker", "bert-reranker")[0].folder)
    with tenuto.load_reranker("ranker") as model:
        return model.rerank(QUERY, DOCUMENTS).results


@pytest.mark.parametrize("route", ["/v1/rerank", "/api/rerank"])
def test_it_gives_the_librarys_scores_best_first(server, expected, route):
    results = [{"index": index, "relevance_score": score} for index, score in expected]
    assert [one["index"] for one in results] == [2, 0, 1]
    assert server.post(route, **ASK).json()["results"] == results
    as_jinas = {"documents": [{"text": text} for text in DOCUMENTS], "return_documents": True}
    best = server.post(route, **ASK | as_jinas, top_n=1).json()["results"]
    assert best == [results[0] | {"document": {"text": DOCUMENTS[2]}}]


def test_a_model_of_another_kind_is_refused(server, expected):
    for route, body in (("/v1/rerank", ASK | {"model": "tiny"}), ("/api/embed", {"input": "a"})):
        reply = server.post(route, **{"model": "ranker"} | body)
        assert (reply.status_code, "reranker" in reply.text) == (400, True)
    assert server.post("/api/show", model="ranker").json()["capabilities"] == ["rerank"]


def test_llamaindex_keeps_the_best_nodes(expected):
    nodes = [NodeWithScore(node=TextNode(text=text), score=0) for text in DOCUMENTS]
    kept = TenutoRerank(model="ranker", top_n=2).postprocess_nodes(nodes, query_str=QUERY)
    assert [(one.text, one.score) for one in kept] == [(DOCUMENTS[i], x) for i, x in expected[:2]]
    assert [one.score for one in nodes] == [0] * 3

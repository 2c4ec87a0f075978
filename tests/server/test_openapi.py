"""Every field that /openapi.json names, given awkward values, and what the replies then are."""

import json
import logging
import random

import pytest

from support.checkpoints import write_bert
from support.serving import HELLO
from tenuto.store import Store

SHORT = {"model": "tiny", "num_predict": 2, "max_tokens": 2, "max_output_tokens": 2}
VALID = {
    "/api/chat": SHORT | {"messages": HELLO},
    "/api/generate": SHORT | {"prompt": "Hi"},
    "/api/generations": SHORT | {"messages": HELLO, "settings": {"max_tokens": 2}},
    "/v1/chat/completions": SHORT | {"messages": HELLO},
    "/v1/completions": SHORT | {"prompt": "Hi"},
    "/v1/responses": SHORT | {"input": "Hi"},
    "/v1/responses/input_tokens": {"model": "tiny", "input": "Hi"},
    "/v1/messages": SHORT | {"messages": HELLO},
    "/v1/messages/count_tokens": {"model": "tiny", "messages": HELLO},
    "/api/embed": {"model": "bert", "input": "a"},
    "/api/embeddings": {"model": "bert", "prompt": "a"},
    "/v1/embeddings": {"model": "bert", "input": "a"},
    "/api/create": {"model": "made", "from": "tiny"},
    "/api/copy": {"source": "tiny", "destination": "twin"},
    "/api/delete": {"model": "twin"},
    "/api/loaded/tokenize": {"model": "tiny", "text": "Hi"},
    "/api/loaded/detokenize": {"model": "tiny", "tokens": [9]},
}
SCALARS = [None, True, 0, -2, 0.5, 2**31, 2**64, 10**400, 1e308, float("nan"), float("-inf")]
SCALARS += ["", " ", "\0", "\ud800", "9" * 5000, "../é\n", "bert"]
KEYS = ["type", "role", "content", "function", "name", "arguments", "parameters", "tool_calls"]
KEYS += ["small", "threshold", "schema", "stop", "logit_bias", "text", "$ref", "1", "9" * 5000]
PARTS = [{}, HELLO[0], {"type": "function", "function": {"name": "f"}, "name": "f"}]
PARTS += [{"role": "assistant", "content": "", "type": "function_call", "call_id": "c"}]


def awkward(chance, depth):
    shape = chance.randrange(4 if depth else 1)
    if shape == 2:
        return [awkward(chance, depth - 1) for _ in range(chance.randrange(3))]
    if shape == 3:
        return chance.choice(PARTS) | {chance.choice(KEYS): awkward(chance, depth - 1)}
    return chance.choice(SCALARS)


def of_its_type(chance, schema):
    """Or it would seldom get past the first check. Lists and objects are left to later ones."""
    kind = chance.choice(schema.get("anyOf", [schema])).get("type", "object")
    part = chance.choice(PARTS) | {chance.choice(KEYS): awkward(chance, 2)}
    shapes = {"array": [part, *HELLO][: chance.randint(1, 2)], "object": part}
    return shapes[kind] if kind in shapes and chance.random() < 0.7 else awkward(chance, 1)


def fields(document, operation):
    match operation:
        case {"requestBody": {"content": {"application/json": {"schema": schema}}}}:
            name = schema.get("anyOf", [schema])[0]["$ref"].rpartition("/")[2]
            return list(document["components"]["schemas"][name]["properties"].items())
    return []


def check(document, operation, reply):
    replies, status = operation["responses"], str(reply.status_code)
    assert reply.status_code < 500, reply.text
    forms = (replies.get(status) or replies[f"{status[0]}XX"]).get("content", {})
    if not reply.content:
        return
    schema = forms[reply.headers["content-type"].partition(";")[0]].get("schema", {})
    if reply.headers["content-type"] == "application/json":
        name = schema.get("$ref", "").rpartition("/")[2]
        assert conforms(reply.json(), document["components"]["schemas"].get(name, schema))


def conforms(value, schema):
    parts = schema.get("properties", {}).items()
    is_of_type = isinstance(value, {"string": str, "integer": int, "object": dict}[schema["type"]])
    return is_of_type and all(conforms(value[name], part) for name, part in parts)


@pytest.fixture
def document(server, tmp_path):
    Store().pull(write_bert(tmp_path / "bert").folder)
    return server.http.get("/openapi.json").json()


def requests(server, document, chance, count):
    """For each route a valid one, and for each field `count` in which that is awkward."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items() if path != "/api/pull" else ():
            own = server.post("/api/generations", **VALID["/api/generations"])
            known = {"name": "tiny", "response_id": "resp_1", "digest": f"sha256:{'0' * 64}"}
            url = path.format(generation_id=own.headers["x-generation-id"], **known)
            valid, named = VALID.get(path, {"model": "tiny"}), fields(document, operation) * count
            changes = [{name: of_its_type(chance, schema)} for name, schema in named]
            for change in [{}, *changes]:
                if not change.get("pause_after_chunk"):  # which would wait for a resume
                    yield operation, method, url, json.dumps(valid | change)


def test_no_value_gets_a_500_or_a_reply_that_the_document_lacks(server, document, caplog):
    statuses = set()
    for operation, method, url, body in requests(server, document, random.Random(0), 1):
        reply = server.http.request(method, url, content=body)
        assert not [r for r in caplog.records if r.levelno >= logging.ERROR], (url, body)
        check(document, operation, reply)
        statuses.add(reply.status_code)
    assert statuses == {200, 400, 404}
    assert '"422"' not in json.dumps(document)

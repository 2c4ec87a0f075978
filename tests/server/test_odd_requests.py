"""Requests as real clients send them: too long, with odd numbers, or after a long agent's run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.serving import HELLO, eventually, sent
from tenuto.api.model import LoadedModel
from tenuto.backend.vocabulary import LlamaVocabulary
from tenuto.core.options import LoadOptions
from tenuto.server import leases

CHAT = "/v1/chat/completions"
CLOCK = {"type": "function", "function": {"name": "clock"}}


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("path", [CHAT, "/api/chat"])
def test_a_document_before_its_question_is_read_or_refused(server, path):
    def ask(size):
        messages = [*turns("d" * size), *turns("Why?")]
        body = {"model": "tiny", "stream": False, "max_tokens": 1, "num_predict": 200}
        return server.post(path, messages=messages, num_ctx=400, **body)

    read = ask(340).json()
    assert read["timings"]["prompt_n"] > 340 and "truncated_messages" not in read
    assert ask(400).status_code == 400


@pytest.mark.parametrize(
    ("path", "field", "asking"),
    [(CHAT, "messages", {"truncate": True}), ("/v1/responses", "input", {"truncation": "auto"})],
)
def test_openais_routes_leave_out_old_turns_only_when_asked(server, path, field, asking):
    body = {"model": "tiny", field: turns("d" * 400, "Read.", "Why?"), "num_ctx": 400}
    refused = server.post(path, **body)
    assert (refused.status_code, refused.json()["error"]["code"]) == (
        400,
        "context_length_exceeded",
    )
    assert server.post(path, **body, **asking).json()["truncated_messages"] == 2


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that was."""
    lengths, encode = [], LlamaVocabulary.encode

    def counting(vocabulary, text, **options):
        lengths.append(len(text))
        return encode(vocabulary, text, **options)

    monkeypatch.setattr(LlamaVocabulary, "encode", counting)
    return lengths


@pytest.mark.parametrize("unit", ["Some prose. ", " ", "<"])
@pytest.mark.parametrize(
    "place",
    [
        lambda text: (CHAT, {"messages": turns(text)}),
        lambda text: (CHAT, {"messages": turns("Hi", text)}),
        lambda text: (CHAT, {"messages": [{"role": text, "content": "Hi"}]}),
        lambda text: (CHAT, {"messages": HELLO, "tools": [{"name": "a", "description": text}]}),
        lambda text: ("/v1/completions", {"prompt": text}),
        lambda text: ("/api/generate", {"prompt": "Hi", "system": text}),
        lambda text: ("/api/chat", {"messages": turns(text, "Read.", text)}),
    ],
)
def test_what_cannot_fit_is_refused_from_its_size(server, tokenized, place, unit):
    path, body = place("." + unit * (300_000 // len(unit)) + ".")
    reply = server.post(path, model="tiny", **body)
    assert reply.status_code == 400 and "at least" in reply.text
    assert sum(tokenized) < 20_000


def test_a_huge_old_turn_is_left_out_unread(server, tokenized):
    body = {"model": "tiny", "stream": False, "num_predict": 1}
    reply = server.post("/api/chat", messages=turns("<" * 300_000, "Read.", "Why?"), **body)
    assert reply.json()["truncated_messages"] == 2 and sum(tokenized) < 20_000


def test_no_more_prompts_are_written_for_a_client_that_has_left(server, monkeypatch):
    begun, chat, requests = [], LoadedModel.chat, server.service.requests

    def leaving(model, *arguments, **options):
        begun.append(model)
        eventually(lambda: connection)[0].close()
        eventually(lambda: not requests.working)
        return chat(model, *arguments, **options)

    monkeypatch.setattr(LoadedModel, "chat", leaving)
    monkeypatch.setattr(leases, "_PROMPT_THREADS", threads := ThreadPoolExecutor())
    connection = []
    connection.append(sent(server, CHAT, {"model": "tiny", "messages": HELLO, "n": 64}))
    eventually(lambda: begun)
    threads.shutdown()
    assert len(begun) == 1


@pytest.mark.parametrize(
    ("odd", "same"),
    [
        ({"reasoning_effort": "high"}, {}),
        ({"reasoning": {"effort": "low"}}, {}),
        ({"reasoning_effort": "default"}, {}),
        ({"num_ctx": -1}, {}),
        ({"repeat_penalty": 0}, {"repeat_penalty": 1}),
        ({"temperature": -1}, {"temperature": 0}),
        ({"top_p": 1.5, "top_k": -5, "min_p": -1}, {}),
        ({"repeat_last_n": -2, "repeat_penalty": 2}, {"repeat_last_n": -1, "repeat_penalty": 2}),
        ({"max_tokens": 2**53, "num_ctx": 40}, {"max_tokens": -1, "num_ctx": 40}),
        ({"user": 17, "metadata": "text", "tool_choice": ""}, {}),
    ],
)
def test_a_value_that_other_servers_take_means_what_it_does_there(server, odd, same):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 8, "seed": 3}
    first, second = (server.post(CHAT, **body | fields) for fields in (odd, same))
    assert first.status_code == 200, first.text
    assert first.json()["choices"] == second.json()["choices"]


def called(**function):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "clock", "arguments": "{}"} | function,
    }
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def returned(content):
    return {"role": "tool", "tool_call_id": "1", "content": content}


@pytest.mark.parametrize(
    ("history", "shown"),
    [
        ([called(arguments='{"zone": "CE'), returned("Bad JSON")], r"{\"zone\": \"CE"),
        ([called(name=None), returned("No such tool")], '"unknown"'),
        ([called(), returned({"hour": 12})], '{"hour": 12}'),
        ([called(), returned([{"hour": 12}, 13])], '[{"hour": 12}, 13]'),
        ([called(), returned(12)], "12"),
        ([called(), returned([{"type": "image_url", "image_url": {}}])], "left out here"),
        ([{"role": "assistant"}, returned("noon")], "noon"),
        ([{"role": "assistant", "content": None, "refusal": "I won't."}], "I won't."),
        (
            [
                {
                    "role": "assistant",
                    "content": [{"type": "thinking"}, {"type": "text", "text": "Soon"}],
                }
            ],
            "Soon",
        ),
        (
            [
                {"role": "assistant", "function_call": {"name": "old"}},
                {"role": "function", "content": ""},
            ],
            '"old"',
        ),
        (
            [{"role": "assistant", "tool_calls": [{"custom": {"name": "sh", "input": "ls"}}]}],
            '"ls"',
        ),
    ],
)
def test_an_agents_conversation_can_always_go_on(serve, monkeypatch, history, shown):
    prompts, start = [], LoadedModel._start

    def watching(model, prompt, *others):
        prompts.append(model.detokenize(prompt.tokens))
        return start(model, prompt, *others)

    monkeypatch.setattr(LoadedModel, "_start", watching)
    messages, tools = [*HELLO, *history, *HELLO], [CLOCK, CLOCK, {"type": "web_search"}]
    server = serve(options=LoadOptions(context=1024))
    reply = server.post(CHAT, model="tiny", messages=messages, tools=tools, max_tokens=1)
    assert reply.status_code == 200, reply.text
    assert shown in prompts[0]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tool_calls": [{}] * 20_000}, "at least"),
        ({"content": "", "unknown": [[]] * 200_000}, "over 100000 JSON values"),
        ({"content": [""] * 200_000}, "over 100000 JSON values"),
    ],
)
def test_a_great_many_small_things_are_refused_unread(server, tokenized, fields, words):
    reply = server.post(CHAT, model="tiny", messages=[{"role": "assistant"} | fields, *HELLO])
    assert reply.status_code == 400 and words in reply.text and not tokenized

"""Drafts and cascades over HTTP, with real clients, and two tiny models of one vocabulary."""

import json
from collections import Counter
from dataclasses import replace

import ollama
import openai
import pytest

import tenuto
from support.servers import closed_address
from support.serving import HELLO, eventually, lines
from tenuto.api.remote.connection import Connection
from tenuto.api.remote.peers import Ollama
from tenuto.api.remote.third_party import ThirdPartyModel
from tenuto.cli.ps import command as ps
from tenuto.core.errors import ModelNotFoundError, SettingsError
from tenuto.core.events import Preview, Text
from tenuto.core.options import LoadOptions
from tenuto.core.team import Cascade, Specialist, Team
from tenuto.decoding import draft_budget
from tenuto.decoding.drafters.lookup import Lookup
from tenuto.decoding.drafters.runners_up import RunnersUp
from tenuto.integrations.llamaindex import Tenuto
from tenuto.store import Store

ID = "an-id-of-my-own-choice"
OWN = f"/api/generations/{ID}"
LENGTH = 16
SAMPLING = {"seed": 3, "ignore_eos": True, "temperature": 1.5, "top_k": 40, "top_p": 0.9}
OPTIONS = SAMPLING | {"num_predict": LENGTH}
SETTINGS = SAMPLING | {"max_tokens": LENGTH}
CASCADE = {"small": "small", "threshold": 0.01, "plausibility": 0}
WRITERS = {"tiny", "small"}


@pytest.fixture(autouse=True)
def small(serve, tiny):
    Store().pull(tiny("gemma2"), name="small")


@pytest.fixture
def team_file(tmp_path):
    table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in CASCADE.items())
    (path := tmp_path / "pair.toml").write_text(f'model = "tiny"\n[cascade]\n{table}')
    return path


@pytest.fixture
def eager(guesses, monkeypatch):
    """One step checks a whole answer, and every guess is shown."""
    monkeypatch.setattr(draft_budget, "MAX_GUESSES", 24)
    monkeypatch.setattr(draft_budget, "SHOWN_CHANCE", 0)


def by_ollama(server, model="tiny", **options):
    chunks = ollama.Client(server.url).chat(model, HELLO, stream=True, options=OPTIONS | options)
    return "".join(chunk.message.content for chunk in chunks)


def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def by_openai(server, model="tiny", **fields):
    create = client(server).chat.completions.create
    return list(create(model=model, messages=HELLO, stream=True, extra_body=SETTINGS | fields))


def content(chunks):
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


def test_a_draft_changes_no_text_and_is_counted(server, guesses):
    plain = by_openai(server, draft="off")
    assert plain[-1].timings["draft_n"] == 0
    assert not any(hasattr(c, name) for c in plain for name in ("preview", "tokens_by_model"))
    counted = Counter()
    for draft in ("small", "ngram"):
        chunks = by_openai(server, draft=draft, preview=True)
        assert content(chunks) == content(plain)
        assert {type(chunk.preview) for chunk in chunks} == {str}
        assert chunks[-1].timings["draft_n"] > 0
        counted.update(chunks[-1].timings)
    eventually(lambda: not server.service.requests.working)
    metrics = server.http.get("/metrics").text
    for kind, name in [("drafted", "draft_n"), ("accepted", "draft_n_accepted")]:
        assert f'draft_tokens_total{{kind="{kind}",model="tiny"}} {counted[name]}.0' in metrics
    assert by_ollama(server, draft="small", preview=True) == content(plain)


def test_a_cascade_by_request_is_the_stored_team_of_an_unchanged_client(server, team_file):
    Store().pull(team_file, name="pair")
    alone, asked = by_ollama(server), by_ollama(server, cascade=CASCADE)
    assert alone != asked
    assert by_ollama(server, "pair") == content(by_openai(server, "pair")) == asked
    assert by_ollama(server, "pair", cascade=False) == alone


def test_every_api_says_who_wrote_each_token(server):
    chunks = by_openai(server, cascade=CASCADE, logprobs=True, top_logprobs=1)
    entries = [e for c in chunks if c.choices[0].logprobs for e in c.choices[0].logprobs.content]
    writers = [entry.model for entry in entries]
    assert (set(writers), len(writers)) == (WRITERS, LENGTH)
    assert chunks[-1].tokens_by_model == Counter(writers)

    ask = {"model": "tiny", "cascade": CASCADE, "logprobs": True, "options": OPTIONS}
    *parts, last = lines(server.post("/api/chat", messages=HELLO, chunking="phrase", **ask))
    entries = [entry for part in parts for entry in part.get("logprobs", ())]  # or a heartbeat
    assert [entry["model"] for entry in entries] == writers
    assert last["tokens_by_model"] == Counter(writers)

    more = {"model": "tiny", "extra_body": SETTINGS | {"cascade": CASCADE}}
    response = client(server).responses.create(
        input=HELLO, max_output_tokens=LENGTH, include=["message.output_text.logprobs"], **more
    )
    assert [entry.model for entry in response.output[0].content[0].logprobs] == writers
    assert response.tokens_by_model == Counter(writers)

    completion = server.post("/v1/completions", prompt="Hi", **ask | SETTINGS | {"logprobs": 0})
    counts, (choice,) = completion.json()["tokens_by_model"], completion.json()["choices"]
    assert Counter(choice["logprobs"]["models"]) == counts


def test_a_drafts_guess_is_shown_before_the_main_model_has_read_the_prompt(server, puppet, eager):
    puppet.says("One, two, three.")
    puppet.allow(0)
    ask = {"draft": "small", "preview": True}
    with client(server).responses.stream(model="tiny", input="Hi", extra_body=ask) as stream:
        (tracked,) = server.service.requests.working
        generation = tracked.controls[0].generation
        puppet.wait_until_held()
        while not any(isinstance(event, Preview | Text) for event in generation.since(0)):
            puppet.allow(1)
            puppet.wait_until_held()
        shown = next(event for event in stream if event.preview)
        assert (shown.type, shown.preview) == ("response.in_progress", "One, two,")
        puppet.free()
        assert stream.get_final_response().output_text == "One, two, three."


def test_sentences_that_one_step_wrote_still_come_one_at_a_time(server, puppet, eager, monkeypatch):
    for drafter in (Lookup, RunnersUp):  # only the small model knows the puppet's lines
        monkeypatch.setattr(drafter, "guess", lambda *_: None)
    sentences = ["Go. ", "Run. ", "Hop. ", "Sit."]
    puppet.says("".join(sentences))
    options = {"draft": "small", "generation_id": ID, "pause_after_chunk": True}
    chunks = ollama.Client(server.url).chat(
        "tiny", HELLO, stream=True, options=options | {"chunking": "sentence"}
    )
    heard = filter(None, (chunk.message.content for chunk in chunks))
    assert next(heard) == sentences[0]
    (tracked,) = server.service.requests.working
    eventually(lambda: tracked.controls[0].generation.finished)
    for count, release in enumerate(["compute", "memory", "memory"], 1):
        status = server.post(f"{OWN}/pause", release=release).json()
        assert (status["state"], status["text"]) == ("paused", "".join(sentences[:count]))
        server.post(f"{OWN}/resume")
        assert next(heard) == sentences[count]
    assert not list(heard)


def test_a_cascade_outlives_a_restart_with_its_text_unbroken(serve, guesses):
    server = serve()
    checked = CASCADE | {"plausibility": 0.01}
    ask = {"model": "tiny", "prompt": "Hi", "cascade": checked, "options": OPTIONS}
    *expected, end = lines(server.post("/api/generate", **ask))
    assert set(end["tokens_by_model"]) == WRITERS
    more = {"generation_id": ID, "pause_after_chunk": True, "chunking": "token", "preview": True}
    with server.http.stream("POST", "/api/generate", json=ask | more) as reply:
        heard = (chunk["response"] for chunk in lines(reply) if chunk["response"])
        first = next(heard)
        for _ in range(4):
            server.post(f"{OWN}/resume")
            first += next(heard)
    server.post(f"{OWN}/pause", release="memory")
    server.stop()

    server = serve()
    assert server.post(f"{OWN}/resume", pause_after_chunk=False).status_code == 200
    *rest, last = lines(server.http.get(f"{OWN}/stream", params={"offset": len(first)}))
    assert first + "".join(c["response"] for c in rest) == "".join(c["response"] for c in expected)
    assert last["tokens_by_model"] == end["tokens_by_model"]


def test_a_cascade_keeps_to_a_schema(server):
    schema = {"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 4, "maxItems": 4}
    ask = {"model": "tiny", "prompt": "Hi", "stream": False, "cascade": CASCADE, "seed": 3}
    reply = server.post("/api/generate", format=schema, **ask).json()
    assert [item in ("ab", "cd") for item in json.loads(reply["response"])] == [True] * 4
    assert sum(reply["tokens_by_model"].values()) == reply["eval_count"]


def test_a_mistake_is_refused_before_any_model_loads(server, tiny):
    for fields, status, problem in [
        ({"draft": "absent"}, 404, "absent"),
        ({"cascade": {"small": ["small", "absent"]}}, 404, "absent"),
        ({"draft": str(tiny())}, 400, "name"),
        ({"cascade": {"small": f"{closed_address()}/small.gguf"}}, 400, "name"),
        ({"draft": ""}, 400, "draft must be"),
        ({"draft": 3}, 400, "draft"),
        ({"cascade": True}, 400, "a table with small"),
        ({"cascade": {"small": "small", "treshold": 0.5}}, 400, "threshold and plausibility"),
        ({"cascade": {"small": "small", "threshold": 80}}, 400, "threshold must be"),
        ({"cascade": {"small": "small", "route": "print"}}, 400, "runs no route"),
        ({"specialists": [{"model": "small", "topic": "code"}]}, 400, "Store the team"),
        ({"preview": "small"}, 400, "preview"),
    ]:
        for path, body in [
            ("/api/chat", {"options": fields}),
            ("/v1/chat/completions", fields),
            ("/api/generations", {"settings": fields}),
        ]:
            reply = server.post(path, model="tiny", messages=HELLO, **body)
            assert (reply.status_code, problem in reply.text) == (status, True), reply.text
    assert server.loaded() == []


def test_a_team_keeps_its_text_and_the_budget_however_small(serve):
    texts = set()
    for budget, in_turn in [(24e6, False), (14e6, True)]:
        server = serve(options=LoadOptions(memory_limit=int(budget)))
        by_ollama(server, "small", num_predict=1)
        texts.add(by_ollama(server, cascade=CASCADE, num_predict=8))
        residents = server.service.residents.all.copy()
        assert sum(resident.model.memory_bytes for resident in residents) <= budget
        assert any(resident.model.plan.in_turn for resident in residents) == in_turn
    assert len(texts) == 1


def test_a_request_without_text_loads_the_partners_too_and_ps_lists_them(server, capsys):
    ollama.Client(server.url).generate("tiny", options={"cascade": CASCADE})
    listed = server.http.get("/api/ps").json()
    (model,) = listed["models"]
    (partner,) = model["partners"]
    assert 0 < partner["size"] < model["size"] <= listed["memory_budget"]
    assert len(ollama.Client(server.url).ps().models) == 1
    ps(host=server.url)
    head, row = capsys.readouterr().out.splitlines()
    assert row[head.index("PARTNERS") :].startswith("small (")


def test_connect_gives_what_load_gives(server, team_file):
    def answer(model, **more):
        reply = model.chat("Hi", logprobs=True, preview=True, **SETTINGS | more)
        texts = [event for event in reply.events(60) if isinstance(event, Text)]
        return texts, replace(reply.result(), timings=None)

    with tenuto.load(team_file) as local:
        expected, defaults = answer(local), local.defaults
    assert set(expected[1].tokens_by_model) == WRITERS
    with tenuto.connect(server.url, "tiny") as model:
        assert answer(model, cascade=Cascade(**CASCADE)) == expected
    team = Team(["small", "tiny"], threshold=CASCADE["threshold"], plausibility=0)
    with tenuto.connect(server.url, team) as model:
        assert (answer(model), model.defaults) == (expected, defaults)
        assert answer(model, cascade=False)[1].tokens_by_model == {}
        with pytest.raises(SettingsError, match=r"Use tenuto\.load"):
            model.chat("Hi", cascade=Cascade("small", route=lambda step: 0))
        with pytest.raises(SettingsError, match="stored team"):
            model.chat("Hi", specialists=[Specialist("small", "code")])
        with pytest.raises(ModelNotFoundError, match="absent"):
            model.chat("Hi", draft="absent")


def test_a_foreign_server_is_sent_nothing_that_it_would_ignore(server, puppet):
    model = ThirdPartyModel(Connection(server.url), Ollama(None, None), "tiny")
    for name, value, problem in [
        ("draft", "ngram", "takes draft"),
        ("cascade", CASCADE, "takes cascade"),
        ("specialists", [Specialist("small", "code")], "takes specialists"),
        ("preview", True, r"tenuto\.preview"),
    ]:
        with pytest.raises(SettingsError, match=problem):
            model.chat("Hi", **{name: value})
    puppet.says("Yes.")
    assert model.chat("Hi", draft="off", cascade=False, preview=False).result().text == "Yes."


def test_llamaindex_takes_a_team_as_a_file_or_in_its_keywords(team_file):
    usual = {"temperature": 1.5, "max_new_tokens": LENGTH, "context_window": 0, "verbose": False}
    answers = []
    for path, loading, generating in [
        (team_file, {}, {}),
        ("tiny", {"cascade": CASCADE}, {}),
        ("tiny", {}, {"cascade": CASCADE, "draft": "off"}),
    ]:
        llm = Tenuto(None, path, model_kwargs=loading, generate_kwargs=generating, **usual)
        answers.append(llm.complete("Hi", **SAMPLING))
        llm.close()
    assert len({answer.text for answer in answers}) == 1
    assert all(set(answer.raw["tokens_by_model"]) == WRITERS for answer in answers)

"""Which prompt a request gets, by the API that it came through."""

import threading

import ollama
import openai
import pytest

from support.serving import HELLO, eventually
from tenuto.api import model
from tenuto.store import Store
from tenuto.text import sandbox

TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
SWITCH = "{{ '<think>' if enable_thinking else '<think></think>' }}"
GO = "{{ if .System }}[{{ .System }}]{{ end }}Q:{{ .Prompt }} A:{{ .Response }}"


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that is started."""
    seen, start = [], model.LoadedModel._start

    def noted(self, prompt, *rest):
        seen.append(self.detokenize(prompt.tokens))
        return start(self, prompt, *rest)

    monkeypatch.setattr(model.LoadedModel, "_start", noted)
    return seen


@pytest.fixture
def clients(server, puppet):
    puppet.says("Hm.</think>Yes.")
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as other:
        yield ollama.Client(server.url), other


def test_only_ollamas_api_thinks_unasked(clients, prompts, tiny):
    Store().pull(tiny(), name="quiet", template=TURNS + SWITCH)
    message = clients[0].chat("quiet", HELLO).message
    assert (message.thinking, message.content) == ("Hm.", "Yes.")
    clients[0].chat("quiet", HELLO, think=False)
    clients[1].chat.completions.create(model="quiet", messages=HELLO)
    clients[1].chat.completions.create(model="quiet", messages=HELLO, reasoning_effort="low")
    assert [text.endswith("</think>") for text in prompts] == [False, True, True, False]


def test_a_developer_is_the_system_only_in_openais_api(clients, prompts, tiny):
    Store().pull(tiny(), name="roles", template=TURNS)
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    clients[1].chat.completions.create(model="roles", messages=messages)
    clients[1].responses.create(model="roles", input=messages)
    clients[0].chat("roles", messages)
    assert prompts == ["system:Be brief;user:Hi;"] * 2 + ["developer:Be brief;user:Hi;"]


def test_a_go_template_may_come_with_a_request_or_a_new_model(clients, prompts):
    clients[0].generate("tiny", "{{ .System }}</s>", system="S", template=GO)
    clients[0].create("made", from_="tiny", template=GO)
    clients[0].chat("made", [*HELLO, {"role": "assistant", "content": "B"}, *HELLO])
    hello = HELLO[0]["content"]
    assert prompts == ["[S]Q:{{ .System }}</s> A:", f"Q:{hello} A:BQ:{hello} A:"]
    assert clients[0].show("made").template == GO


def test_a_requests_template_is_no_file_and_holds_up_nobody(clients, server, tmp_path):
    (path := tmp_path / "secret.jinja").write_text("{{ 'secret' }}")
    assert server.post("/api/generate", model="tiny", prompt="Hi", template=str(path)).is_error

    texts, leases = [], server.service.residents.all[0].leases
    ask = threading.Thread(
        target=lambda: texts.append(clients[0].generate("tiny", "Hi", template=GO).response)
    )
    eventually(lambda: not leases)
    with sandbox.FOR_REQUESTS._lock:  # as while a slow template runs
        ask.start()
        eventually(lambda: leases)
        assert clients[0].chat("tiny", HELLO).done and not texts
    ask.join()
    assert texts == ["Hm.</think>Yes."]

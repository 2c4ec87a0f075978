"""Each example runs with its default arguments, and SmolLM2-135M under the larger model's name."""

import io
import queue
import runpy
import shutil
import socket
import subprocess
import sys
import threading
import wave
from ast import literal_eval
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

import tenuto
from support.puppet import Puppet
from support.stand_ins import lend_downloads, stand_in
from tenuto.api.control import Control
from tenuto.text.template import Template
from tenuto.voice.output import Output
from tenuto.voice.synthesizer import Synthesizer

EXAMPLES = Path(__file__).parents[2] / "examples"
CHROMIUM = shutil.which("chromium")
QUESTION = "What is a fjord?"


@pytest.fixture
def run(smollm2, kept_home, home, tmp_path, monkeypatch, capsys):
    """`run(name, *arguments)` is what the example prints."""
    stand_in("smollm2:360m", smollm2)
    lend_downloads(kept_home, home, monkeypatch)
    monkeypatch.chdir(tmp_path)

    def printed(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return printed


@pytest.fixture
def loaded(monkeypatch):
    """The models that an example has loaded."""
    models, load = [], tenuto.load
    monkeypatch.setattr(tenuto, "load", lambda name: models.append(load(name)) or models[-1])
    return models


@pytest.mark.real
def test_the_model_rests_while_each_phrase_becomes_sound(run, loaded, smollm2, monkeypatch):
    stand_in("smollm2:360m", smollm2, stop=["."])  # one sentence is enough
    spoken, states, synthesize = [], set(), Synthesizer.__call__

    def watched(synthesizer, phrase):
        spoken.append(phrase)
        states.update((model.stats().running, model.stats().paused) for model in loaded)
        return synthesize(synthesizer, phrase)

    monkeypatch.setattr(Synthesizer, "__call__", watched)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{QUESTION}\n"))
    printed = run("voice.py", "--output", "talk.wav")
    system = runpy.run_path(str(EXAMPLES / "voice.py"))["SYSTEM"]
    with tenuto.load("smollm2:360m") as model:
        unbroken = model.chat(QUESTION, system=system, temperature=0, max_tokens=80).result().text
    assert "".join(spoken[1:]) == unbroken  # the first is the synthesizer's warm-up
    assert printed.split() == unbroken.split()
    assert states - {(0, 0)} == {(0, 1)}  # none running, and one paused until it has ended
    with wave.open("talk.wav") as wav:
        assert 1.5 < len(printed.split()) * wav.getframerate() / wav.getnframes() < 4.5


@pytest.mark.real
def test_the_assistant_remembers_only_what_was_played_before_it_was_cut_off(smollm2):
    queued = []
    speaker = Output(queued.append, stop=lambda: len(queued.pop()) // 2 if queued[2:] else 0)
    with tenuto.load(smollm2) as model:
        assistant = runpy.run_path(str(EXAMPLES / "voice.py"))["Assistant"](
            model, str.encode, speaker
        )
        assistant.answer("Tell me a long story about a fjord, a boat and a cat.")
        assistant.speaking.join()
        del queued[3:], assistant.phrases[3:]
        assistant.hear("No, wait")
        heard = b"".join(queued).decode().rstrip()
        assert (len(queued), assistant.messages[-1]) == (2, {"role": "assistant", "content": heard})
        assistant.answer("No, wait")
        assistant.speaking.join()
        assert assistant.reply.result().timings.prompt_n == 1


@pytest.mark.real
def test_both_models_of_the_team_write(run, smollm2):
    stand_in("smollm2:135m", smollm2)
    turns, text, shares = run("team.py").strip("\n").split("\n\n")
    writers, pieces = zip(*(line.split(" | ") for line in turns.splitlines()), strict=True)
    assert set(map(str.strip, writers)) == {"smollm2:135m", "smollm2:360m"}
    assert "".join(map(literal_eval, pieces)) == text and "sky" in text
    assert len(shares.splitlines()) == 2


@pytest.mark.real
def test_llamaindex_answers_from_the_right_note(run):
    _, note, answer = run("rag.py").split("\n", 2)
    assert "Our cat" in note and "Biscuit" in answer


@pytest.mark.real
def test_another_process_finishes_the_same_story(run):
    beginning = run("resume.py").partition("\n\nSaved")[0]
    command = [sys.executable, "-X", "utf8", EXAMPLES / "resume.py"]
    story = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    opening = runpy.run_path(str(EXAMPLES / "resume.py"))["OPENING"]
    with tenuto.load("smollm2:360m") as model:
        unbroken = model.complete(opening, max_tokens=80, seed=1).result().text
    assert story == f"{opening}{unbroken}\n" and not Path("story.tenuto").exists()
    assert story.startswith(beginning) and len(opening) < len(beginning) < len(story) / 2


@pytest.mark.real
def test_the_template_s_own_roles_reach_the_model(run, monkeypatch):
    prompts, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *a: prompts.append(render(*a)) or prompts[-1])
    assert "Pepper" in run("roles.py")
    assert "Pepper.\nThe kitchen thermometer shows 17 degrees.\n<|im_end|>" in "".join(prompts)


@pytest.fixture
def site(tiny, loaded, monkeypatch):
    """The web app on a free port: its address, its model, and that model's puppet."""
    stand_in("smollm2:360m", tiny())
    servers = queue.Queue()

    def serve(app, port):
        servers.put(server := uvicorn.Server(uvicorn.Config(app, log_config=None)))
        server.run([listener])

    monkeypatch.setattr(uvicorn, "run", serve)
    monkeypatch.setattr(sys, "argv", ["web_app.py"])
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as thread:
        script = thread.submit(runpy.run_path, str(EXAMPLES / "web_app.py"), run_name="__main__")
        server, puppet = servers.get(timeout=120), Puppet(monkeypatch)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", loaded[0], puppet
        puppet.free()
        server.should_exit = True
        script.result()


def test_visitors_share_the_model_s_steps_and_one_who_leaves_cancels(site, monkeypatch):
    url, model, puppet = site
    replies, chat, left = [], model.chat, threading.Event()
    cancel = Control.cancel
    monkeypatch.setattr(Control, "cancel", lambda control: cancel(control) or left.set())
    monkeypatch.setattr(model, "chat", lambda text: replies.append(chat(text)) or replies[-1])
    puppet.says(answer := "Hello there, and welcome. " * 4)
    puppet.allow(0)
    with httpx.Client(trust_env=False, timeout=60) as http, ExitStack() as visits:
        ask = partial(http.stream, "POST", f"{url}/ask")
        leaver, *others = (visits.enter_context(ask(json={"question": q})) for q in "ABCD")
        leaver.close()
        assert left.wait(60)
        puppet.free()
        assert replies[0].result().finish_reason == "cancelled"
        assert [visit.read().decode() for visit in others] == [answer] * 3
        assert http.post(f"{url}/ask", json={"question": "x" * 999}).status_code == 400
    assert puppet.steps < 2 * len(answer)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_markup_stays_text_in_the_web_app(site):
    url, _, puppet = site
    puppet.says("<i>Grüß</i> you")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()
        page.goto(url)
        page.get_by_label("Question").fill("<b>Hi</b>")
        page.get_by_role("button").click()
        expect(page.locator("p")).to_have_text("<b>Hi</b> <i>Grüß</i> you", timeout=60_000)

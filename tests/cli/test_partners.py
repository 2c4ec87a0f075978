import io
import json
import sys
from dataclasses import replace

import pytest

from support.parrot import Parrot, as_current
from support.piped import piped_reply, result_of
from support.servers import FileServer
from support.serving import Running
from tenuto import Cascade, Done, Settings, Text
from tenuto.cli import main
from tenuto.cli.answer import print_json, print_speed
from tenuto.cli.chat import ChatLoop
from tenuto.cli.source import Source
from tenuto.cli.transcript import ChatState
from tenuto.core.team import as_json
from tenuto.store import Store

TEAM = Settings(cascade=Cascade(("own",), 0.7, 0.6))


def cascade(*arguments, **keywords):
    return as_json(Cascade(*arguments, **keywords))


class Model:
    """The model "team" has a cascade."""

    system = None

    def __init__(self, name, log, **keywords):
        self.name, self._log = name, log
        self.defaults = (TEAM if name == "team" else Settings()).updated(self._partners(keywords))
        log.append(("load", name, self._partners(keywords)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    close = __exit__

    def chat(self, _, **keywords):
        if "logprobs" not in keywords:  # not a previewer's own request, which may or may not come
            self._log.append(("chat", self.name, self._partners(keywords)))
        return piped_reply(Text("Yes", (0,)), Done(result_of("Yes")))[0]

    def _partners(self, keywords):
        return {k: v for k, v in keywords.items() if k in ("draft", "cascade", "preview")}


@pytest.fixture
def run(monkeypatch, capsys):
    """What was loaded and asked, or else the error."""

    def run(line, terminal=False):
        log = []
        monkeypatch.setattr("tenuto.api.load.load", lambda name, **k: Model(name, log, **k))
        monkeypatch.setattr(Source, "_at_found", lambda _, url: Model("server", log))
        monkeypatch.setattr("tenuto.cli.screen.can_preview", lambda: terminal)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Why?")))
        with pytest.raises(SystemExit) as ended:
            main(["run", *line.split()])
        out, err = capsys.readouterr()
        assert out == ("" if ended.value.code else "Yes\n")
        return err if ended.value.code else log

    return run


@pytest.mark.parametrize(
    ("options", "partners"),
    [
        ("--draft ngram", {"draft": "ngram"}),
        ("--small a --small b --threshold 0", {"cascade": cascade(("a", "b"), 0)}),
        ("--small a --plausibility .5", {"cascade": cascade("a", plausibility=0.5)}),
        ("--preview a", {}),  # nobody would see it
    ],
)
def test_partners_are_loaded_with_the_model(options, partners, run):
    assert run(f"big {options}") == [("load", "big", partners), ("chat", "big", partners)]


def test_a_threshold_alone_adjusts_a_team(run):
    assert run("team --threshold .1")[-1][2] == {"cascade": cascade("own", 0.1, 0.6)}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--threshold .5", "Name one with --small MODEL"),
        ("--small a --threshold 2", "threshold must be"),
        ("--preview ngram", "--preview must be a small model"),
    ],
)
def test_mistakes_are_named(options, problem, run):
    assert problem in run(f"big {options}", terminal=True)


def test_another_kind_of_server_is_not_left_to_ignore_partners(run):
    with FileServer() as server:
        assert "Only a Tenuto server" in run(f"big --host {server.url} --draft a")


@pytest.mark.parametrize(
    ("options", "where"),
    [("--draft a --small b", "server"), ("--draft ./a.gguf", "big"), ("--small ./b.gguf", "big")],
)
def test_a_running_server_gets_only_names(options, where, run, monkeypatch):
    monkeypatch.setattr("tenuto.api.remote.probe.running_server", lambda: "http://127.0.0.1:1")
    assert run(f"big {options}")[-1][1] == where


@pytest.mark.parametrize(
    ("line", "loaded", "asked"),
    [
        ("big --preview a", ["big"], {"draft": "a", "preview": True}),
        ("big --preview a --small a", ["big"], {"cascade": cascade("a"), "preview": True}),
        ("big --preview a --draft off", ["big", "a"], {"draft": "off"}),
    ],
)
def test_the_previewer_is_the_draft_if_it_can_be(line, loaded, asked, run):
    *loads, chat = run(line, terminal=True)
    assert ([name for _, name, _ in loads], chat) == (loaded, ("chat", "big", asked))


@pytest.mark.parametrize(
    ("commands", "settings"),
    [
        (["/set draft off", "/set preview true"], {"draft": "off", "preview": True}),
        (["/set threshold .1"], {"cascade": cascade("own", 0.1, 0.6)}),
        (["/set threshold .1", "/set threshold"], {"cascade": cascade("own", 0.7, 0.6)}),
        (['/set small ["a", "b"]', "/set threshold 7"], {"cascade": cascade(("a", "b"), 0.7, 0.6)}),
        (["/set small a", "/set small"], {}),
        (["/set cascade off"], {"cascade": False}),
    ],
)
def test_a_chat_sets_shows_saves_and_loads_them(commands, settings, capsys):
    model = Parrot()
    model.defaults = TEAM
    ChatLoop(as_current(model), ChatState()).run([*commands, "/set", "/save mine"])
    ChatLoop(as_current(model), ChatState()).run(["/load mine", "a"])
    assert model.requests[0][1] == {"system": None, **settings}
    assert "\ncascade = " in capsys.readouterr().err


def test_the_speed_line_and_json_say_who_wrote(capsys):
    plain = result_of("Yes")
    guessed = replace(plain, timings=replace(plain.timings, draft_n=8, draft_n_accepted=6))
    shared = replace(guessed, tokens_by_model={"a": 9, "b\x1b": 1})
    for result in (plain, guessed, shared):
        print_speed(result)
    print_json("b", shared)
    out, err = capsys.readouterr()
    assert [line.split("; ")[2:] for line in err.splitlines()] == [
        [],
        ["6 of 8 tokens guessed ahead were right"],
        ["written by a 90%, b\\x1b 10%", "6 of 8 tokens guessed ahead were right"],
    ]
    assert json.loads(out)["tokens_by_model"] == shared.tokens_by_model


def test_a_real_cascade_here_and_through_a_server(tiny, monkeypatch, capsys):
    def answer(*options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Why?")))
        with pytest.raises(SystemExit, match="0"):
            main(["run", "big", "--small=small", "--max-tokens=4", "--seed=1", "--json", *options])
        result = json.loads(capsys.readouterr().out)
        return result["tokens"], {name: n for name, n in result["tokens_by_model"].items() if n}

    for name, kind in [("big", "Q8_0"), ("small", "Q4_0")]:
        Store().pull(tiny(kind=kind), name=name)
    here = answer("--threshold=0")
    assert here[1] == {"small": 4}
    with Running() as server:
        assert answer("--threshold=0", "--host", server.url) == here
        assert answer("--threshold=1", "--host", server.url)[1] == {"big": 4}

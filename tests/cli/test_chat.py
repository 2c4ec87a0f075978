import json
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from support.parrot import Parrot, as_current
from tenuto.cli.chat import ChatLoop
from tenuto.cli.editor import typed_entries
from tenuto.cli.transcript import ChatState


def chat(*entries):
    """The requests that the model gets: the messages' text, and the options."""
    model = Parrot()
    ChatLoop(as_current(model), ChatState()).run(entries)
    return model.requests


def typed(keys):
    with create_pipe_input() as keyboard, create_app_session(input=keyboard):
        keyboard.send_text(keys + "\x04")
        return list(typed_entries())


def test_each_turn_carries_the_earlier_ones_and_only_answers_go_to_standard_output(capsys):
    requests = chat("a", "", '"""\nb\n"""', "/bye", "c")
    assert [messages for messages, _ in requests] == [["a"], ["a", "a!", "b"]]
    out, err = capsys.readouterr()
    assert out == "a!\nb!\n"
    assert err.count("20.0 tokens/s") == 2
    assert err.count("Parrots only repeat.") == 1


def test_ctrl_c_keeps_the_chat_and_what_was_said():
    assert chat("^C", "a ^C b", "c")[-1][0] == ["a ^C b", "a!", "c"]


def test_an_error_costs_only_its_own_turn(capsys):
    assert chat("a", "HUGE", "b FAIL", "/nonsense", "/usr/bin?")[-1][0] == ["a", "a!", "/usr/bin?"]
    err = capsys.readouterr().err
    assert all(text in err for text in ("200 tokens", "off its perch", "no command /nonsense"))


def test_clear_keeps_the_system_prompt_and_the_settings():
    requests = chat("/system Be brief.", "/set seed 3", "a", "/clear", "b")
    assert requests[-1] == (["b"], {"system": "Be brief.", "seed": 3})


def test_the_system_prompt_is_shown_and_removed(capsys):
    assert chat("/system", '/system ""', "a")[0][1] == {"system": ""}
    assert "You are a parrot." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("commands", "settings"),
    [
        (["/set temperature .2"], {"temperature": 0.2}),
        (["/set top-k=5"], {"top_k": 5}),
        (["/set parameter num_predict 9"], {"max_tokens": 9}),
        (["/set stop 10"], {"stop": "10"}),
        (['/set stop ["\\n", "a b"]'], {"stop": ["\n", "a b"]}),
        (["/set seed 1", "/set seed"], {}),
        (["/set seed 1", "/set seed hot", "/set colour red", "/set"], {"seed": 1}),
    ],
)
def test_set(commands, settings):
    assert chat(*commands, "a")[0][1] == {"system": None, **settings}


def test_stats_and_help(capsys):
    chat("/stats", "a", "/stats", "/help")
    err = capsys.readouterr().err
    assert all(text in err for text in (" 0 of 100 tokens", "17 of 100 tokens", "/save NAME"))


def test_a_saved_chat_is_private_and_goes_on_where_it_was(home, capsys):
    chat("/system Be brief.", "/set seed 3", "é", "/save mine", "/save mine")
    path = home / "chats/mine.json"
    assert path.stat().st_mode & 0o077 == 0
    assert json.loads(path.read_text())["version"] == 1
    capsys.readouterr()
    requests = chat("/load", "/load mine", "b")
    assert requests == [(["é", "é!", "b"], {"system": "Be brief.", "seed": 3})]
    assert "\nmine\n" in capsys.readouterr().err


def test_save_replaces_another_chat_only_when_told_to(home, capsys):
    def saved():
        return [message.content for message in ChatState.load("mine").messages[::2]]

    chat("one", "/save mine", "two", "/save mine")
    chat("/load mine", "three", "/set seed 1", "/save mine")
    assert saved() == ["one", "two", "three"]
    chat("other", "/save mine")
    chat("/load mine", "/clear", "/save mine")
    assert capsys.readouterr().err.count("/save! mine") == 2
    assert saved() == ["one", "two", "three"]
    chat("other", "/save! mine")
    assert saved() == ["other"]


def test_save_does_not_replace_some_other_file(tmp_path, capsys):
    path = tmp_path / "notes.txt"
    path.write_text("Precious")
    chat(f"/save {path}")
    assert path.read_text() == "Precious"
    assert "not a saved chat" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"version": 3}, "newer Tenuto"),
        ({"format": "other"}, "not a saved chat"),
        ({"messages": [5]}, "damaged"),
        ({"settings": {"seed": "x"}}, "damaged"),
    ],
)
def test_a_bad_file_leaves_the_chat_as_it_was(change, problem, tmp_path, capsys):
    path = ChatState().save(str(tmp_path / "chat.json"), "parrot")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert chat("a", f"/load {path}", "b")[-1][0] == ["a", "a!", "b"]
    assert problem in capsys.readouterr().err


@pytest.mark.parametrize(
    ("terminal", "shown"), [(True, "\\x1b[2J[b]!\n"), (False, "\x1b[2J[b]!\n")]
)
def test_an_answer_cannot_steer_a_terminal_but_a_pipe_gets_it_as_it_is(
    terminal, shown, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    chat("\x1b[2J[b]")
    assert capsys.readouterr().out == shown


def test_entries_of_several_lines():
    keys = 'a\x1b\rb\r"""c\rd"""\r\x1b[200~e\nf\x1b[201~\r'
    assert typed(keys) == ["a\nb", '"""c\nd"""', "e\nf"]


def test_ctrl_c_drops_the_line_being_typed():
    assert typed("a\x03b\r") == ["b"]


def test_the_history_is_kept_in_private(home):
    typed("a secret\r")
    assert "a secret" in (home / "history").read_text()
    assert (home / "history").stat().st_mode & 0o077 == 0


def test_a_chat_works_without_a_usable_home(home, capsys):
    home.write_text("A file, not a folder")
    assert typed("a\r") == ["a"]
    assert "not kept" in capsys.readouterr().err

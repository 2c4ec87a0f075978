"""The file of a saved chat."""

import errno
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenuto.cli.transcript import ChatState, saved_names
from tenuto.core.errors import SettingsError, StorageError
from tenuto.core.messages import Message
from tenuto.core.settings import Settings

FORMAT_1 = (Path(__file__).parents[1] / "data/chat-1.json").read_text("utf-8")
CASCADE = {"small": ["smollm2:135m"], "threshold": 0.8}
CHAT = ChatState(
    "Be brief.",
    {"seed": 3, "temperature": 0.2, "stop": ["\n\n"], "cascade": CASCADE},
    (Message("user", "Où est Zürich?"), Message("assistant", "En Suisse.\nVoilà.")),
)
KEYS = st.sampled_from(["role", "content", "type", "text", "small", "model", "route", "1", ""])
JSON = st.recursive(
    st.sampled_from([None, True, -1, 2, 10**400, 0.5, float("nan"), "", "user", "\ud800", "a\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
PLACES = [
    *[(key,) for key in json.loads(FORMAT_1)],
    *[("settings", setting.name) for setting in fields(Settings)],
    *[("settings", "cascade", key) for key in ("small", "threshold", "plausibility", "route")],
    *[("messages", 0, key) for key in ("role", "content", "images", "name")],
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("chat") / "chat.json"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("name", ["~/Mon été.JSON", "'~/Mon été.JSON'", "Mon été.JSON"])
def test_format_1_opens_however_it_was_saved(name, encoding, newline, home, monkeypatch):
    monkeypatch.chdir(home.parent)
    Path("Mon été.JSON").write_text(FORMAT_1, encoding, newline=newline)
    assert ChatState.load(name) == CHAT


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 3', "newer Tenuto"),
        ('"version": 1', '"version": "2"', "version must be"),
        ('"seed": 3', '"seed": "3"', "seed must be"),
        ('"seed": 3,', '"seed": 3,,', "not JSON: .* line 7"),
        ('"messages"', '"turns"', "messages must be"),
    ],
)
def test_a_refusal_names_its_cause(old, new, cause, path):
    path.write_text(FORMAT_1.replace(old, new), "utf-8")
    with pytest.raises(StorageError, match=cause):
        ChatState.load(str(path))


@given(place=st.sampled_from(PLACES), value=JSON)
def test_any_field_is_refused_or_can_be_saved_again(place, value, path):
    owner = saved = json.loads(FORMAT_1)
    for key in place[:-1]:
        owner = owner[key]
    owner[place[-1]] = value
    path.write_text(json.dumps(saved))
    try:
        loaded = ChatState.load(str(path))
    except StorageError:
        return
    assert ChatState.load(str(loaded.save(str(path), "model"))).messages == loaded.messages


@given(
    at=st.integers(0, len(FORMAT_1)), gone=st.sampled_from([0, 1, 999]), new=st.binary(max_size=3)
)
def test_any_damage_is_refused_or_loses_no_message(at, gone, new, path):
    data = FORMAT_1.encode()
    path.write_bytes(data[:at] + new + data[at + gone :])
    with suppress(StorageError):
        assert len(ChatState.load(str(path)).messages) == 2


def test_a_full_disk_leaves_the_old_file(home, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    CHAT.save("mine", "model")
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="disk is full"):
        patch.setattr(os, "fsync", full)
        ChatState().save("mine", "model", force=True)
    assert ChatState.load("mine") == CHAT
    assert [path.name for path in (home / "chats").iterdir()] == ["mine.json"]


def test_a_process_that_dies_while_it_saves_leaves_the_old_file():
    CHAT.save("mine", "model")
    program = (
        "import os; from tenuto.cli.transcript import ChatState;"
        "os.fsync = lambda _: os._exit(9); ChatState().save('mine', 'model', force=True)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    assert (ChatState.load("mine"), saved_names()) == (CHAT, ["mine"])
    ChatState("Next").save("mine", "model", force=True)
    assert ChatState.load("mine").system == "Next"


def test_a_binary_file_is_not_replaced(path):
    path.write_bytes(b"\x89PNG\0")
    with pytest.raises(StorageError, match="Choose another name"):
        CHAT.save(str(path), "model")


def test_a_name_that_no_file_can_have_is_refused():
    with pytest.raises(SettingsError, match="Choose another name"):
        CHAT.save("a\0", "model")


@pytest.mark.parametrize(("name", "stem"), [("nul", "%6Eul"), ("at 10:30", "at 10%3A30")])
def test_on_windows_a_name_is_never_a_device_or_a_stream(name, stem, monkeypatch):
    monkeypatch.setattr("tenuto.core.files.sys", SimpleNamespace(platform="win32"))
    assert CHAT.save(name, "model").stem == stem
    assert ChatState.load(name) == CHAT

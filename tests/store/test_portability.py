"""Files and folders as people name and save them, and as other systems allow them."""

import json
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

from support.checkpoints import CHAT_TEMPLATE, write_checkpoint
from support.ggufs import gguf_bytes, write_gguf
from tenuto.core import files
from tenuto.store import Store


def test_names_are_distinct_files_that_windows_allows(store, hub, storage, monkeypatch):
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    hub.publish("org/m", {"C:m*.gguf": gguf_bytes()})
    store.pull(storage.add({"nul.gguf": gguf_bytes()}), name="org/M:a")
    names = ["con", "Aux.v2", "com1", "con:a", "console", "c:a", "c.a", "c/a", "c_a", "a.", "a"]
    for name in names:
        store.copy("org/m:A", name)
    store.pull("org/m@v1")
    assert {entry.name for entry in store.list()} == {"org/M:a", "org/m@v1", *names}
    paths = [str(path.relative_to(store.home)) for path in store.home.rglob("*")]
    assert len({path.lower() for path in paths}) == len(paths)
    for path in map(PureWindowsPath, paths):
        assert not (path.drive or set(path.name) & set('<>:"|?*') or path.name.endswith("."))
        assert path.name.partition(".")[0].lower() not in ("con", "aux", "com1", "nul")
    for name in names:
        store.remove(name.upper())
    assert len(store.list()) == 2


def test_spaces_accents_capitals_and_the_home_folder(home, monkeypatch):
    monkeypatch.setenv("USERPROFILE", str(home.parent))
    monkeypatch.setenv("TENUTO_HOME", "~/mes [données]")
    monkeypatch.chdir(home.parent)
    [big] = write_gguf(home.parent / "Large/Très gros.GGUF")
    write_checkpoint(home.parent / "petit modèle")
    text = 'MODEL = "Large"\r\n[Cascade]\r\nSmall = "~/petit modèle"\r\n'
    (home.parent / "Mon équipe.TOML").write_bytes(text.encode("utf-16"))
    store = Store()
    team = store.pull("~/Mon équipe.TOML")
    assert (team.path, team.parameters["cascade"]["small"]) == (big, ["petit-modele"])
    assert [entry.name for entry in store.list()] == ["Mon-equipe", "petit-modele", "Tres-gros"]
    assert store.find("petit-modele").path.is_relative_to(home.parent / "mes [données]")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_checkpoint_that_was_edited_on_windows(store, tmp_path, encoding):
    folder = write_checkpoint(tmp_path / "tuned").folder
    clean = store.pull(folder).path.read_bytes()
    texts = {
        path: json.dumps(json.loads(path.read_bytes()), indent=1) for path in folder.glob("*.json")
    }
    for path, text in (texts | {folder / "chat_template.jinja": CHAT_TEMPLATE}).items():
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert store.pull(folder).path.read_bytes() == clean

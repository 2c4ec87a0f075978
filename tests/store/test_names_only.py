import pytest

from support.ggufs import gguf_bytes, write_gguf
from tenuto.core.errors import ModelNotFoundError, SettingsError
from tenuto.store import Store


@pytest.fixture
def guarded():
    return Store(names_only=True)


@pytest.mark.parametrize("method", ["find", "resolve", "pull", "remove"])
def test_paths_and_urls_are_refused(guarded, store, storage, tmp_path, method):
    path = write_gguf(tmp_path / "m.gguf")[0]
    store.pull(path, name="mine")
    url = storage.add({"m.gguf": gguf_bytes()})
    for ref in (path, str(path), str(tmp_path), "m.gguf", "./m", "~/m", "../m", url, "", None):
        with pytest.raises(SettingsError, match="tenuto pull PATH_OR_URL"):
            getattr(guarded, method)(ref)
    assert storage.requests == []
    assert guarded.find("MINE:latest").path == path


def test_a_file_that_is_spelled_like_a_name_is_not_seen(guarded, store, hub, tmp_path, monkeypatch):
    (tmp_path / "org").mkdir()
    write_gguf(tmp_path / "m.gguf")[0].rename(tmp_path / "org" / "repo")
    monkeypatch.chdir(tmp_path)
    assert store.find("org/repo")
    assert guarded.find("org/repo") is None
    for method in (guarded.pull, guarded.remove):
        with pytest.raises(ModelNotFoundError):
            method("org/repo")


def test_a_name_with_a_host_is_found_but_never_pulled(guarded, store, storage, tmp_path):
    name = f"{storage.url.removeprefix('http://')}/ns/model"
    with pytest.raises(SettingsError, match="TENUTO_REGISTRY"):
        guarded.pull(name)
    store.pull(write_gguf(tmp_path / "m.gguf")[0], name=name)
    assert guarded.resolve(name).name == name
    assert storage.requests == []

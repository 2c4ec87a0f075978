"""A password or token goes to its server, and is neither stored nor shown."""

import base64
import json
import logging
import traceback

import pytest

import tenuto
from support.ggufs import gguf_bytes, gguf_files
from tenuto.cli import main
from tenuto.cli.editor import _history
from tenuto.cli.transcript import ChatState
from tenuto.core.address import parse_address
from tenuto.core.errors import DownloadError, TenutoError
from tenuto.store import Store

LOGIN = "Basic " + base64.b64encode(b"name:SECRET").decode()


def signed(url, token="SECRET"):
    return f"{url.replace('://', '://name:SECRET@')}?token={token}"


def stored_text(home):
    files = [path for path in home.rglob("*") if path.is_file()]
    return "".join(f"{path} {path.read_bytes()}" for path in files)


@pytest.fixture
def url(storage):
    def guard(request, reply):
        if request.headers.get("Authorization") != LOGIN or "token" not in request.query:
            reply.status = 401

    storage.tamper = guard
    return storage.add({"x.gguf": gguf_bytes()})


def test_no_command_stores_or_shows_them(url, home, tmp_path, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    (modelfile := tmp_path / "Modelfile").write_text(f"FROM {signed(url)}\nSYSTEM Hi")
    (team := tmp_path / "duo.toml").write_text(f'model = "mine"\ndraft = "{signed(url)}"')
    for status, *words in [
        (1, "show", signed(url)),
        (0, "pull", signed(url)),
        (0, "pull", signed(url)),
        (0, "create", "mine", "-f", modelfile),
        (0, "cp", signed(url), "twin"),
        (0, "pull", team),
        (0, "list", "--json"),
        *[(0, "show", name, "--json") for name in ("x", "mine", "duo", team)],
        (0, "show", team, "--modelfile"),
        (0, "rm", signed(url)),
    ]:
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, words)))
        assert ended.value.code == status, words
        assert "SECRET" not in f"{capsys.readouterr()} {stored_text(home)}", words
    assert "x.gguf" in caplog.text and "SECRET" not in caplog.text


def test_a_new_token_means_the_same_model(url, store):
    entry = store.pull(signed(url))
    assert (entry.name, entry.source) == ("x", url)
    assert store.pull(signed(url, "renewed")) == store.find(url) == entry
    with pytest.raises(DownloadError, match="give the whole URL"):
        store.pull("x")


def test_each_shard_gets_the_token(url, storage, store):
    first = storage.add(gguf_files("big.gguf", shards=2))
    assert store.pull(signed(first)).source == first


@pytest.mark.parametrize(("path", "name"), [("get", "token"), ("x.gguf", "version")])
def test_a_query_that_chooses_the_file_still_does(storage, store, home, path, name):
    url = storage.add({path: gguf_bytes(seed=1)})
    first = store.pull(f"{url}?{name}=SECRET1")
    storage.add({path: gguf_bytes(seed=2)})
    second = store.resolve(f"{url}?{name}=SECRET2")
    assert (first.path.read_bytes(), second.path.read_bytes()) == (
        gguf_bytes(seed=1),
        gguf_bytes(seed=2),
    )
    assert store.find(f"{url}?{name}=SECRET1") == first
    assert "SECRET" not in stored_text(home)
    with pytest.raises(DownloadError, match="without its query"):
        store.pull(first.name)


def test_a_switch_stays(storage, store):
    url = storage.add({"x.gguf": gguf_bytes()}) + "?download=true"
    assert store.pull(url) == store.pull("x")
    assert storage.requests[-1].query == {"download": ["true"]}


@pytest.mark.parametrize(
    "form",
    [
        "http://name:SECRET@{}/absent.gguf?sig=SECRET",
        "http://name:SECRET@{}",
        "http://SECRET@{}/x#SECRET",
        "http://name:a/SECRET@{}/x.gguf",
        "http://name:SECRET#1@{}/x.gguf",
        "ftp://name:SECRET@{}/x.gguf",
    ],
)
@pytest.mark.parametrize("names_only", [False, True])
def test_no_error_shows_them(storage, form, names_only):
    reference = form.format(storage.url.removeprefix("http://"))
    with pytest.raises(TenutoError) as raised:
        Store(names_only=names_only).pull(reference)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_a_servers_address_is_refused_without_showing_them():
    with pytest.raises(TenutoError, match=r"'http://box:8000' is not"):
        parse_address("http://name:SECRET@box:8000")


@pytest.mark.parametrize("use", [Store.list, lambda store: store.find("x")])
def test_an_old_record_loses_them(url, store, home, use):
    entry, path = store.pull(signed(url)), home / "models/x.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"source": signed(url)}))
    use(store)
    assert "SECRET" not in stored_text(home)
    assert store.find("x") == store.find(signed(url)) == entry


def test_a_chat_keeps_none_of_a_models(home):
    url = "https://box.example/x.gguf"
    ChatState(settings={"draft": signed(url), "cascade": {"small": [signed(url)]}}).save("a", "m")
    _history(lambda: True).store_string(f"/set small {signed(url)}")
    assert "SECRET" not in stored_text(home)
    assert ChatState.load("a").settings == {"draft": url, "cascade": {"small": [url]}}


def test_a_mirror_does_not_get_the_saved_login(hub, store, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr("tenuto.store.hub.get_token", lambda: "hf_saved")
    hub.publish("org/m", {"m-Q8_0.gguf": gguf_bytes()})
    store.pull("org/m")
    assert {request.headers.get("Authorization") for request in hub.requests} == {None}


def test_a_mirrors_password_is_not_shown(hub, store, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("://", "://name:SECRET@"))
    hub.publish("org/m", {"m-Q8_0.gguf": gguf_bytes()}, token="hf_member")
    with pytest.raises(DownloadError, match=f"terms at {hub.url}/org/m"):
        store.pull("org/m")


def test_a_saved_generation_keeps_none_of_a_partners(storage, tiny, tmp_path):
    small = signed(storage.add({"small.gguf": tiny(kind="Q8_0").read_bytes()}))
    with tenuto.load(tiny(), cascade={"small": [small]}) as model:
        reply = model.chat("Hi", max_tokens=4)
        text = reply.result().text
        reply.save(path := tmp_path / "saved")
    assert b"SECRET" not in path.read_bytes()
    assert tenuto.restore(path).result().text == text

"""Who may ask, how much, and what the server tells of it."""

import logging
import math
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.servers import FileServer
from support.serving import HELLO, eventually
from tenuto.core.address import Address, parse_address
from tenuto.core.errors import SettingsError
from tenuto.server.config import MAX_BODY_BYTES, MAX_HEAD_BYTES, MAX_MESSAGES, Config
from tenuto.server.run import Server


def test_only_local_names_are_answered_to(serve):
    server = serve(hosts=("*.lan",))
    good = ["localhost:1", "LOCALHOST.", "[::1]:80", "10.0.0.2", "app.localhost", "pi.lan"]
    for host in [*good, socket.gethostname()]:
        assert server.http.get("/", headers={"host": host}).status_code == 200, host
    for host in ["other.example", "", "localhost.other.example", "127.0.0.1.example", "a:b:c"]:
        reply = server.http.get("/", headers={"host": host})
        assert (reply.status_code, "--allow-host" in reply.text) == (403, True), host


def test_only_known_pages_may_call(serve):
    server = serve(origins=("https://*.mine.example/",), api_key="secret")
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    for origin in ["http://localhost:3000", "tauri://localhost", "https://app.mine.example"]:
        preflight = server.http.options("/api/chat", headers={"origin": origin, **asking})
        assert preflight.headers["access-control-allow-origin"] == origin
        reply = server.http.get("/", headers={"origin": origin})
        assert reply.headers["access-control-expose-headers"] == "X-Generation-Id, X-Request-Id"
    for origin in ["https://other.example", "null", "", "http://localhost.other.example"]:
        for headers in ({"origin": origin}, {"origin": origin, **asking}):
            reply = server.http.request(
                "OPTIONS" if headers.keys() & asking else "GET", "/", headers=headers
            )
            assert (reply.status_code, "OLLAMA_ORIGINS" in reply.text) == (403, True), origin
            assert "access-control-allow-origin" not in reply.headers


def test_a_known_page_may_reach_a_private_network(serve):
    http = serve(origins=("https://mine.example",), api_key="secret").http
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-private-network": "true",
    }
    for origin, status, allowed in [("mine", 200, "true"), ("other", 403, None)]:
        reply = http.options("/api/chat", headers={"origin": f"https://{origin}.example", **asking})
        assert reply.status_code == status
        assert reply.headers.get("access-control-allow-private-network") == allowed


def test_a_key_guards_all_but_liveness(serve):
    http = serve(api_key="secret").http
    assert http.get("/").status_code == http.get("/health").status_code == 200
    for path in ("/api/ps", "/metrics", "/api/generations", "/openapi.json"):
        for wrong in ({}, {"authorization": "Bearer secre"}, {"authorization": b"Bearer \xff"}):
            assert http.get(path, headers=wrong).status_code == 401
        assert http.get(path, headers={"authorization": "bearer secret"}).status_code == 200
    assert http.post("/v1/completions").json()["error"]["type"] == "authentication_error"


def test_a_model_is_only_ever_a_name(server, tiny, monkeypatch):
    monkeypatch.chdir(tiny().parent)
    with FileServer() as elsewhere:
        for model in (str(tiny()), tiny().name, f"./{tiny().name}", f"{elsewhere.url}/m.gguf"):
            reply = server.post("/api/chat", model=model, messages=HELLO)
            assert reply.status_code == 400, model
    assert not elsewhere.requests
    assert not server.loaded()


def test_limits_refuse_before_a_model_is_loaded(server):
    large = b" " * (MAX_BODY_BYTES + 1)
    for content in (large, iter([large])):
        assert server.http.post("/api/chat", content=content).status_code == 413
    many = server.post("/api/chat", model="tiny", messages=HELLO * (MAX_MESSAGES + 1))
    assert (many.status_code, str(MAX_MESSAGES) in many.text) == (400, True)
    schema = {"type": "integer"}
    for _ in range(40):
        schema = {"type": "array", "items": schema}
    assert server.post("/api/chat", model="tiny", messages=HELLO, format=schema).status_code == 400
    for content in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"model":"\\ud800"}'):
        assert server.http.post("/api/chat", content=content).status_code == 400, content[:20]
    assert not server.loaded()


def test_headers_without_end_are_cut_off(server):
    address = parse_address(server.url)
    with socket.create_connection((address.host, address.port), 60) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\nX-Long: ")
        with pytest.raises(ConnectionError):
            connection.sendall(b"x" * 64 * MAX_HEAD_BYTES)
    assert server.http.get("/").status_code == 200


def test_wrong_methods_and_routes(server):
    assert server.http.get("/api/chat").status_code == 405
    assert server.http.get("/v1/nothing").json()["error"]["type"] == "not_found_error"
    assert server.http.head("/api/version").status_code == 200


def test_metrics_and_logs_count_without_quoting(server, puppet, caplog):
    caplog.set_level(logging.DEBUG, "tenuto")
    puppet.says("ANSWER")
    ask = {"messages": [{"role": "user", "content": "PROMPT"}], "generation_id": "SECRET" * 3}
    server.post("/api/chat", model="tiny", **ask)
    server.post("/api/chat", model="NOTHING", messages=[{"role": "user", "content": ["PROMPT", 5]}])
    server.http.get(f"/api/generations/{ask['generation_id']}")
    eventually(lambda: "stop after 6 tokens" in caplog.text)

    text = server.http.get("/metrics").text
    families = text_string_to_metric_families(text)
    samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert samples["tenuto_tokens_total", "written", "tiny"] == 6
    assert samples["tenuto_http_requests_total", "/api/chat", "404"] == 1
    assert samples["tenuto_first_token_seconds_count", "tiny"] == 1
    assert samples["tenuto_kv_cells_used", "tiny"] > 6
    for word in ("PROMPT", "ANSWER", "SECRET", "NOTHING"):
        assert word not in text + caplog.text


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("", Address()),
        ("0.0.0.0", Address("0.0.0.0")),
        (":8080", Address(port=8080)),
        ("::1", Address("::1")),
        ("[::1]:80", Address("::1", 80)),
        ("https://box.example/llm/", Address("box.example", 443, "https", "/llm")),
        ("HTTP://box", Address("box", 80)),
    ],
)
def test_addresses_as_ollama_reads_them(text, address):
    assert parse_address(text) == address


def test_ollamas_variables_are_honoured_and_tenutos_come_first():
    ollamas = {
        "HOST": '"0.0.0.0:1"',
        "KEEP_ALIVE": "-1",
        "CONTEXT_LENGTH": "4096",
        "MAX_QUEUE": "9",
    }
    ollamas |= {"NUM_PARALLEL": "0", "ORIGINS": "a://b, c://d", "KV_CACHE_TYPE": "Q8_0"}
    environment = {f"OLLAMA_{name}": value for name, value in ollamas.items()}
    config = Config.from_environment(environment | {"TENUTO_MAX_QUEUE": "7"})
    assert (config.host, config.port, config.keep_alive) == ("0.0.0.0", 1, math.inf)
    assert (config.options.context, config.options.cache_type) == (4096, "q8_0")
    assert (config.limits.parallel, config.limits.max_queue) == (64, 7)
    assert config.origins == ("a://b", "c://d")
    assert Config.from_environment({}) == Config("127.0.0.1", 11434)
    for name, value in {"NUM_PARALLEL": "many", "KEEP_ALIVE": "soon", "HOST": "x:y"}.items():
        with pytest.raises(SettingsError, match=value):
            Config.from_environment({f"OLLAMA_{name}": value})


def test_a_taken_port_names_its_holder(server):
    server.http.get("/")  # it has started: a holder gets only a moment to answer
    with FileServer() as other:
        other.files["/"] = b"Ollama is running"
        for url, words in ((other.url, "Ollama holds port"), (server.url, "Tenuto is already")):
            with pytest.raises(SettingsError, match=words):
                Server(Config(port=parse_address(url).port))

"""Requests as HTTP clients really send them get what the plain request gets."""

import gzip
import http.client
import json
import socket
from contextlib import closing

import httpx
import pytest

from support.serving import HELLO, eventually, said
from tenuto.server.config import MAX_BODY_BYTES

ID = "an-id-of-my-own-choice"
SHOW = b'{"model": "tiny"}'
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
OFFERS = [H2C, *({"Connection": "upgrade", "Upgrade": name} for name in ("TLS/1.2", "websocket"))]


@pytest.fixture
def connection(server):
    with closing(http.client.HTTPConnection("127.0.0.1", httpx.URL(server.url).port, 60)) as opened:
        yield opened


@pytest.fixture
def raw(server):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60) as opened:
        yield opened


def head(line, **headers):
    return "\r\n".join([line, *(f"{k}: {v}" for k, v in headers.items()), "", ""]).encode()


@pytest.mark.parametrize("offer", OFFERS, ids=lambda offer: offer["Upgrade"])
def test_an_offer_to_upgrade_is_passed_over(server, connection, offer, caplog):
    expected = server.http.post("/api/show", content=SHOW).json()
    for body in (SHOW, iter([SHOW[:5], SHOW[5:]]), SHOW + b" " * 10**6):  # on one connection
        connection.request("POST", "/api/show", body, offer)
        assert json.load(connection.getresponse()) == expected
    assert not caplog.text


def test_a_body_that_waits_for_leave_is_read_despite_an_offer(raw):
    more = {"Host": "localhost", "Expect": "100-continue", "Content-Length": len(SHOW)}
    raw.sendall(head("POST /api/show HTTP/1.1", **H2C, **more))
    with raw.makefile("rb") as reply:
        assert [reply.readline(), reply.readline()] == [b"HTTP/1.1 100 Continue\r\n", b"\r\n"]
        raw.sendall(SHOW)
        assert reply.readline() == b"HTTP/1.1 200 OK\r\n"


def test_a_client_that_offered_an_upgrade_cancels_by_hanging_up(server, connection, puppet):
    puppet.allow(0)
    ask = {"model": "tiny", "messages": HELLO, "generation_id": ID, "stream": False}
    connection.request("POST", "/api/chat", json.dumps(ask), H2C)
    puppet.wait_until_held()
    connection.close()
    server.wait_for_hang_up(ID)
    puppet.free()
    eventually(lambda: not server.service.requests.working)
    assert server.http.get(f"/api/generations/{ID}").json().get("state") == "cancelled"


def test_http_1_0_needs_no_host_and_gets_a_stream_without_chunks(raw, puppet):
    puppet.says("Hello.")
    body = json.dumps({"model": "tiny", "messages": HELLO}).encode()
    raw.sendall(head("POST /api/chat HTTP/1.0", **{"Content-Length": len(body)}) + body)
    with raw.makefile("rb") as reply:
        _, _, lines = reply.read().partition(b"\r\n\r\n")
    assert said(map(json.loads, lines.splitlines())) == "Hello."


@pytest.mark.parametrize(
    "path", ["/api/show/", "//api/show", "/api//show", "http://localhost/api/show"]
)
def test_a_path_as_clients_join_it_is_answered_without_a_redirect(connection, path):
    connection.request("POST", path, SHOW)
    assert connection.getresponse().status == 200


def test_a_slash_too_many_does_not_pass_the_key(serve):
    server = serve(api_key="secret")
    for path in ("//api/tags", "/api/tags/", "/v1//models"):
        assert server.http.get(server.url + path).status_code == 401


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_have_a_byte_order_mark(server, encoding):
    assert server.http.post("/api/show", content=SHOW.decode().encode(encoding)).is_success


def test_a_body_in_another_encoding_is_told_the_right_one(server):
    reply = server.http.post("/api/show", content='{"model": "café"}'.encode("cp1252"))
    assert (reply.status_code, "UTF-8" in reply.text) == (400, True)


def test_a_body_may_be_in_gzip_and_is_limited_once_unpacked(server):
    def post(content):
        return server.http.post("/api/show", content=content, headers={"content-encoding": "gzip"})

    packed = gzip.compress(SHOW)
    assert post(packed).is_success and post(iter([packed[:12], packed[12:]])).is_success
    assert post(gzip.compress(SHOW + b" " * MAX_BODY_BYTES)).status_code == 413
    assert "Content-Encoding" in post(SHOW).json()["error"]

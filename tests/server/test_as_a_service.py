"""Preloading, the log's level and form, and the manual's systemd unit."""

import json
import re
import shutil
import subprocess
import sys

import httpx
import pytest

from support.manual import REPOSITORY
from support.serving import HELLO, eventually
from tenuto.core.errors import SettingsError
from tenuto.server.config import Config
from tenuto.store import Store

SERVE = [sys.executable, "-m", "tenuto", "serve", "--port=0"]


def test_a_preloaded_model_is_there_once_it_is_healthy_and_stays(serve):
    server = serve(preload=("tiny",), keep_alive=0)
    eventually(lambda: server.http.get("/health").is_success)
    assert server.loaded() == ["tiny"]
    server.post("/api/chat", model="tiny", messages=HELLO, options={"num_predict": 1})
    assert server.loaded() == ["tiny"]
    with pytest.raises(SettingsError, match="tenuto pull other"):
        serve(preload=("other",))


def test_one_that_cannot_be_loaded_ends_the_server(tiny, tmp_path):
    (path := tmp_path / "broken.gguf").write_bytes(
        tiny().read_bytes().replace(b"attn_q", b"attn_x")
    )
    Store().pull(path)
    flags = ["--preload=broken", "--log-level=ERROR"]
    done = subprocess.run([*SERVE, *flags], capture_output=True, text=True, timeout=120)
    assert (done.returncode, "Error: Cannot load" in done.stderr) == (1, True)
    assert "Listening" not in done.stderr


def test_each_line_of_a_json_log_is_an_object_with_fields(tiny):
    Store().pull(tiny(), name="tiny")
    command = [*SERVE, "--log-format=json", "--log-level=debug"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        url = next(line for line in server.stderr if "Listening" in line)
        body = {"model": "tiny", "prompt": "secret", "options": {"num_predict": 3, "seed": 1}}
        address = json.loads(url)["message"].split()[-1]
        reply = httpx.post(f"{address}/api/generate", json=body, timeout=60, trust_env=False)
        server.terminate()
        log = server.stderr.read()
    lines = list(map(json.loads, log.splitlines()))
    own = [line for line in lines if line.get("request_id") == reply.headers["x-request-id"]]
    fields = {name: value for line in own for name, value in line.items()}
    assert [fields[name] for name in ("path", "status", "predicted_n")] == ["/api/generate", 200, 3]
    assert ("secret" in log, {line["level"] for line in lines} >= {"debug", "info"}) == (
        False,
        True,
    )


def test_variables_set_them_too():
    names = {"TENUTO_PRELOAD": "a, b", "TENUTO_LOG_LEVEL": "Warning", "TENUTO_LOG_FORMAT": "json"}
    config = Config.from_environment(names)
    assert (config.preload, config.log_level, config.log_format) == (("a", "b"), "warning", "json")
    with pytest.raises(SettingsError, match="debug, info"):
        Config.from_environment({"TENUTO_LOG_LEVEL": "loud"})


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="It needs systemd-analyze.")
def test_systemd_accepts_the_manuals_unit(tmp_path):
    unit = re.search(r"```ini\n(.*?)```", (REPOSITORY / "docs/server.md").read_text(), re.S)[1]
    path = tmp_path / "tenuto.service"
    path.write_text(re.sub(r"(?<=ExecStart=)\S+", sys.executable, unit))
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (done.returncode, "tenuto.service" in done.stderr) == (0, False), done.stderr

"""Ray runs only in a network namespace of its own, so its tests are in a process of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tenuto.core.errors import SettingsError
from tenuto.server.config import Config
from tenuto.server.replicas.places import conversation_keys

APART = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "--map-root-user"]
# The second address stands for the machine's own, on which Ray must not listen.
NETWORK = "ip link set lo up && ip address add 192.0.2.1/24 dev lo && ip route add default dev lo"


def test_two_replicas_in_a_namespace(tmp_path):
    probe = shutil.which("unshare") and subprocess.run([*APART, "sh", "-c", NETWORK])
    if not probe or probe.returncode:
        pytest.skip("It needs `unshare`, `ip`, and the right to make a namespace.")
    inner = [sys.executable, "-m", "pytest", "-xq", Path(__file__).with_name("with_replicas.py")]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    done = subprocess.run(
        [*APART, "sh", "-c", f'{NETWORK} && "$@"', "sh", *inner, f"--basetemp={tmp_path}/in"],
        env=environment | {"TENUTO_TEST_APART": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout[-8000:]


def test_a_later_turn_finds_an_earlier_one_and_a_first_turn_finds_none():
    def keys(*texts, **fields):
        return conversation_keys({"messages": [{"content": text} for text in texts], **fields})

    left = set(keys("Hi")[1])
    assert left & set(keys([{"text": "Hi", "cache_control": {}}], "Hello", "Why?")[0])
    for earlier, _ in (keys("Hi"), keys("Ho", "Hello", "Why?"), keys("Hi", "a", "b", user="x")):
        assert not left & set(earlier)
    assert set(keys("What is", prepare=True)[1]) & set(keys("What is it?")[0])


@pytest.mark.parametrize("given", [{"replicas": 0}, {"replicas": "x"}, {"ray_address": "auto"}])
def test_a_mistake_names_the_flag(given):
    with pytest.raises(SettingsError, match="--replicas"):
        Config(**given)

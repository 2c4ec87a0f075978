"""What a released version wrote opens whole today. Never change the files in data/released.

Commit 8310237 wrote them, with its data folder at /tmp/example/tenuto. Its models `large` and
`small` were tiny ones with seeds 0 and 1, pulled from a registry. Tests build those again.

A generation goes on to the very same text only with the version and the kind of processor that
began it, which `exact` tells. Anywhere else it still keeps its beginning and its settings.
"""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import tenuto
from support.machines import GB
from support.serving import Running, eventually, lines
from support.tiny import SPECIAL, write_tiny
from tenuto.cli.transcript import ChatState
from tenuto.engine.saving.file import read_saved
from tenuto.hardware.machine_file import read_machine
from tenuto.store import ModelEntry, Store
from tenuto.store.team_file import read_team

RELEASED = Path(__file__).parent / "data/released"
LARGE = "weights/502b3f540e40732f41a97d182bb57ae8/model.gguf"
SMALL = "weights/b433073d8a764717faee20f508f878a4/model.gguf"


def tokens_of(text):
    return [len(SPECIAL) + byte for byte in text.encode()]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("small") / "small.gguf", kind="Q8_0", seed=1)


@pytest.fixture
def store(home, tiny, small):
    """The released store, moved to this test's home."""
    shutil.copytree(RELEASED / "store", home)
    for place, weights in {LARGE: tiny(kind="Q8_0"), SMALL: small}.items():
        (home / place).parent.mkdir(parents=True)
        (home / place).hardlink_to(weights)
    return Store()


def test_a_store_has_its_pulled_models_its_created_one_and_its_team(store, home):
    large = ModelEntry("large", home / LARGE, "large")
    created = replace(large, created=True, parent="large")
    cascade = {"small": ["small"], "threshold": 0.01, "plausibility": 0.05}
    assert {entry.name: entry for entry in store.list()} == {
        "large": large,
        "small": ModelEntry("small", home / SMALL, "small"),
        "Pirate": replace(
            created,
            name="Pirate",
            system="Sé bref.",
            parameters={"temperature": 0.5, "stop": ["END"]},
            context=256,
            template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
            messages=({"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}),
            license="MIT",
        ),
        "duo": replace(
            created,
            name="duo",
            parameters={"draft": "ngram", "cascade": cascade},
            team_file="/tmp/example/duo.toml",
        ),
    }


def test_a_created_model_answers_as_it_was_defined(store, tmp_path):
    with tenuto.load("pirate", progress=False, threads=1) as model:
        reply = model.chat("Hi", max_tokens=1)
        reply.result()
        reply.save(tmp_path / "saved")
        sequence = read_saved(tmp_path / "saved").sequence
        prompt = model.detokenize(sequence.prompt[1:])
        assert prompt == "system: Sé bref.\nuser: Who?\nassistant: Me.\nuser: Hi\n"
        assert model.context == 256
        assert (sequence.settings.temperature, sequence.settings.stop) == (0.5, ("END",))


def test_a_saved_generation_has_its_request_its_answer_and_its_state():
    saved = read_saved(RELEASED / "generation.tenuto")
    origin, sequence = saved.origin, saved.sequence
    assert (origin.name, origin.path) == ("large", f"/tmp/example/tenuto/{LARGE}")
    assert (origin.context, origin.kernels, origin.cache_type) == (512, "exact", "f16")
    assert origin.build == "tenuto 0.1.0, arithmetic 2, llama-cpp-python 0.3.38, avx512"
    assert sequence.messages == (tenuto.Message("user", "Hi"),)
    assert sequence.settings == tenuto.Settings(
        temperature=0.9,
        logit_bias=dict.fromkeys(tokens_of("abcdefgh"), 20),
        seed=7,
        stop=["END"],
        max_tokens=24,
        logprobs=True,
        top_logprobs=1,
        draft="off",
    )
    assert (saved.text, len(sequence.prompt)) == ("dehhhh", 22)
    state = saved.read_state()
    assert (state.tokens, len(state.data)) == ((*sequence.prompt, *tokens_of("dehhh")), 28052)


def test_a_saved_generation_goes_on(store):
    result = tenuto.restore(RELEASED / "generation.tenuto", progress=False, threads=1).result()
    assert re.fullmatch("dehhhh[a-h]{18}", result.text)
    assert (result.seed, result.finish_reason, len(result.logprobs)) == (7, "length", 24)
    first = result.logprobs[0]
    assert (first.logprob, first.top[0].token) == (-6.027350402739446, 238)
    if result.exact:
        assert (result.text, result.timings.prompt_n) == ("dehhhheeaaaaadddgaaaaaaa", 0)


def test_a_team_s_saved_generation_goes_on_within_its_schema(store):
    path = RELEASED / "team-generation.tenuto"
    saved = read_saved(path)
    assert (saved.text, saved.origin.name, list(saved.origin.partners)) == ('"eh', "duo", ["small"])
    assert saved.sequence.settings.cascade == tenuto.Cascade("small", 0.01, 0.05)

    result = tenuto.restore(path, progress=False, threads=1).result()
    assert re.fullmatch('"eh[a-h]{28}"', result.text)
    assert result.tokens_by_model.keys() == {"large", "small"}
    if result.exact:
        assert result.text == '"ehhhheeaaaaadddddgaaadddddddgg"'
        assert result.tokens_by_model == {"large": 21, "small": 11}


def test_a_paused_request_goes_on_in_the_format_that_it_was_asked_in(store, home):
    """It asked /v1/chat/completions for 32 tokens, in sentences, with the usage at the end."""
    shutil.copytree(RELEASED / "paused", home / "paused")
    route, sent = "/api/generations/a-request-paused-on-disk", "dehbheehachhcdddgdgceeagheaa\n"
    assert [saved.text for saved in tenuto.paused()] == [f"{sent}a"]

    with Running() as server:
        assert server.http.get(route).json() == {"state": "paused", "text": sent, "tokens": 29}
        server.post(f"{route}/resume", pause_after_chunk=False).raise_for_status()
        *chunks, last = lines(server.http.get(f"{route}/stream"))
        eventually(lambda: not tenuto.paused())

    assert {(chunk["id"], chunk["model"], chunk["created"]) for chunk in chunks} == {
        ("chatcmpl-a-request-paused-on-disk", "large", 1798577550)
    }
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert re.fullmatch(f"{sent}a[a-h\n]{{2}}", text)
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (22, 32)
    if last["exact"]:
        assert text == f"{sent}aaa"


def test_a_saved_chat():
    cascade = {"small": ["smollm2:135m"], "threshold": 0.8}
    assert ChatState.load(str(RELEASED / "chat.json")) == ChatState(
        "Be brief.",
        {"seed": 3, "temperature": 0.2, "stop": ["\n\n"], "cascade": cascade},
        (
            tenuto.Message("user", "Où est Zürich?"),
            tenuto.Message("assistant", "En Suisse.\nVoilà."),
        ),
    )


def test_a_team_file():
    cook = tenuto.Specialist("cook", "food", ("Une crêpe?", "A soup?"))
    assert read_team(RELEASED / "team.toml") == tenuto.Team(
        ["tiny", "small", "big"],
        threshold=0.8,
        plausibility=0.05,
        draft="ngram",
        specialists=[tenuto.Specialist("sums", "math"), cook],
    )


def test_a_machine_file():
    machine = read_machine(RELEASED / "machine.toml")
    rates, [gpu] = machine.rates, machine.devices
    assert (machine.name, machine.vector, machine.quota) == ("Every key", "avx512", 6.5)
    assert [(node.cores, node.available_bytes) for node in machine.nodes] == [(4, 30 * GB)] * 2
    assert (machine.memory.total_bytes, machine.swap_bytes) == (64 * GB, 2 * GB)
    assert (rates.bandwidth, rates.core_bandwidth) == (50 * GB, 9 * GB)
    assert (rates.operation_seconds, machine.disk_bandwidth) == (4e-6, 0.5 * GB)
    written = {"Q4_0": 30e9, "Q6_K": 25.5e9, "attention": 7e9, "stock_float": 10.5e9}
    assert written.items() <= rates.arithmetic.items()
    assert (gpu.description, gpu.total_bytes, gpu.free_bytes) == ("A card", 12 * GB, 11 * GB)
    assert machine.device_bandwidths == {gpu.name: 290 * GB}

"""Real placements: on workers on loopback, and on this machine's GPU if it has one."""

import logging
import re
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import tenuto
from support.replies import paused_completion
from support.servers import closed_address
from support.tiny import ARCHITECTURES
from support.workers import running_worker
from tenuto.backend import devices, kernels, library, relay
from tenuto.backend.llama import LlamaModel
from tenuto.backend.overrides import pattern
from tenuto.backend.weights import Weights
from tenuto.core.model import Capacity, Span
from tenuto.core.options import LoadOptions
from tenuto.formats.header import read_header
from tenuto.hardware.device import Device
from tenuto.hosting import trials
from tenuto.memory.placement import Placement, place

TOKENS = [5 + i * 37 % 250 for i in range(48)]
REQUEST = {"max_tokens": 60, "ignore_eos": True, "temperature": 0}
needs_gpu = pytest.mark.skipif(not devices.local_gpus(), reason="llama.cpp finds no GPU")


@pytest.fixture(autouse=True)
def _gpus_allowed(monkeypatch):
    monkeypatch.delenv("TENUTO_DEVICE", raising=False)


@pytest.fixture(scope="module")
def worker():
    with running_worker() as process:
        yield process.address


@pytest.fixture(params=["worker", pytest.param("gpu", marks=needs_gpu)])
def where(request):
    """The load options that choose a device."""
    return on(request.getfixturevalue("worker")) if request.param == "worker" else {}


def on(*addresses):
    return {"rpc": addresses, "device": "cpu", "threads": 1}


@contextmanager
def placed(path, **changes):
    header, options = read_header(path), LoadOptions(**changes)
    split = place(header, devices.devices(options.rpc), options, 0, 0)
    ours = kernels.instruction_set() if options.kernels == "auto" else None
    with (
        closing(
            Weights(header, Placement(ours, layout=split if split.devices else None))
        ) as weights,
        closing(LlamaModel(weights, Capacity(256, 256, 2), 1)) as model,
    ):
        yield model, split
        assert not (ours and weights.accelerator.misread)


def logits(model):
    """Of a long step, and then of single tokens."""
    spans = [Span(0, 0, TOKENS[:44], 44), *(Span(0, i, [TOKENS[i]], 1) for i in range(44, 48))]
    return np.concatenate([model.forward([span])[0].copy() for span in spans])


def assert_like_the_cpus(path, got):
    with placed(path, device="cpu") as (model, _):
        expected = logits(model)
    errors = abs(got - expected) / expected.std()
    # Medians, since a near tie may send a token to another expert.
    assert np.median(errors[:44]) < 0.03 and np.median(errors[44:]) < 0.03


def loaded_bytes(caplog):
    """By kind of buffer, as libllama logged them."""
    sizes = Counter()
    for name, size in re.findall(r"(\S+) model buffer size = +([\d.]+) MiB", caplog.text):
        sizes[name] += float(size) * 2**20
    return sizes


def load(path, **options):
    """The model, and what it said."""
    events = []
    model = tenuto.load(path, progress=events.append, **options)
    return model, " ".join(event.text for event in events if isinstance(event, tenuto.Notice))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {}) for name in ARCHITECTURES),
        ("llama", {"gpu_layers": 2}),
        ("llama", {"gpu_layers": 1}),
        ("granitemoe", {"cpu_moe": True}),
        ("granitemoe", {"cpu_moe": 1}),
        ("granitemoe", {"cpu_moe": True, "kernels": "stock"}),
        ("qwen3next", {"cpu_moe": True}),
        ("qwen3next", {"cpu_moe": True, "gpu_layers": 2}),
    ],
)
def test_weights_go_where_planned_and_compute_the_same(tiny, where, architecture, options, caplog):
    path = tiny(architecture)
    with caplog.at_level(logging.DEBUG), placed(path, **where, **options) as (model, split):
        got = logits(model)
    sizes = loaded_bytes(caplog)
    packed_bytes = sizes.pop("Tenuto", 0)
    elsewhere_bytes = sum(size for name, size in sizes.items() if not name.startswith("CPU"))
    planned_bytes = sum(share.weights_bytes for name, share in split.shares.items() if name)
    assert elsewhere_bytes == pytest.approx(planned_bytes, rel=0.03, abs=8000)

    left = split.left_on_cpu(read_header(path)).tensors
    layer_bytes = sum(t.size_bytes for t in left if t.name.startswith("blk") and t.type)
    expected_bytes = 0 if "kernels" in options else layer_bytes
    assert packed_bytes == pytest.approx(expected_bytes, rel=0.03, abs=8000)
    assert_like_the_cpus(path, got)


@pytest.mark.parametrize(("shares", "counts"), [("1,2", [1, 2]), ("2,1", [2, 1]), ("0,1", [3])])
def test_two_workers_share_the_layers(tiny, worker, shares, counts, caplog):
    with running_worker() as other, caplog.at_level(logging.DEBUG):
        with placed(tiny(), **on(worker, other.address), tensor_split=shares) as (model, _):
            got = logits(model)
        assigned = Counter(re.findall(r"layer +\d+ assigned to device (RPC\d+)", caplog.text))
    assert list(assigned.values()) == counts
    assert_like_the_cpus(tiny(), got)


@needs_gpu
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_worker_and_a_gpu_together(tiny, device):
    with running_worker(device=device) as other:
        shares = [1] * len(devices.devices([other.address]))
        with placed(tiny(), rpc=[other.address], tensor_split=shares) as (model, split):
            assert {device.kind for device in split.devices} == {"rpc", "gpu"}
            assert_like_the_cpus(tiny(), logits(model))


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3next"])
def test_pausing_saving_and_restoring(tiny, where, architecture, tmp_path):
    model, said = load(tiny(architecture), cpu_moe=True, **where)
    assert re.search(r"Running 2 layers and the output on .*experts of 2 layers on the CPU", said)
    with model:
        expected = model.complete("Once", **REQUEST, cache_salt="solo").result()
        reply = midway(model, **REQUEST)
        reply.save(tmp_path / "saved")
        reply.pause("memory")
        reply.resume()
        assert (reply.result().tokens, expected.exact) == (expected.tokens, False)
    restored = tenuto.restore(tmp_path / "saved", cpu_moe=True, **where)
    assert (restored.result().tokens, restored.result().timings.prompt_n) == (expected.tokens, 0)

    on_cpu = tenuto.restore(tmp_path / "saved", device="cpu")
    assert any("computed again" in getattr(event, "text", "") for event in on_cpu.events())
    assert len(on_cpu.result().tokens) == REQUEST["max_tokens"]


def midway(model, **request):
    return paused_completion(model, "Once", **request)


def test_conversations_share_steps_and_keep_apart(tiny, where):
    """Rounding may turn a near tie, so each token is only required to be about the CPU's best."""
    prompts = [TOKENS[start : start + 10 + start] for start in range(6)]
    with tenuto.load(tiny(), **where) as model:
        replies = [model.complete(prompt, **REQUEST, repeat_penalty=1) for prompt in prompts]
        answers = [list(reply.result().tokens) for reply in replies]
    with placed(tiny(), device="cpu") as (cpu, _):
        for prompt, answer in zip(prompts, answers, strict=True):
            cpu.rewind(0, 0)
            rows = cpu.forward([Span(0, 0, prompt + answer[:-1], len(answer))])[0][:, 5:]
            chosen = [
                (row, token - 5) for row, token in zip(rows, answer, strict=True) if token > 4
            ]
            assert chosen and all(row.max() - row[at] < 0.3 * row.std() for row, at in chosen)


def test_one_process_can_have_two_models_on_a_worker(tiny, worker):
    with tenuto.load(tiny(), **on(worker)) as one, tenuto.load(tiny("gemma2"), **on(worker)) as two:
        results = [model.complete("a", **REQUEST).result() for model in (one, two)]
    assert [(len(result.tokens), result.exact) for result in results] == [(60, False)] * 2


def test_a_lost_worker_fails_its_answers_and_nothing_else(tiny):
    with running_worker() as process, tenuto.load(tiny(), device="cpu") as local:
        model = tenuto.load(tiny(), context=20_000, **on(process.address))
        expected = model.complete("Once", **REQUEST | {"max_tokens": 400}).result().tokens
        paused = midway(model, **REQUEST | {"max_tokens": 400}, cache_salt="own")
        running = model.complete("a", ignore_eos=True)
        next(iter(running))
        process.kill()
        lost = f"Lost the worker {process.address}.*Start it again"
        for reply in (running, model.complete("b")):
            with pytest.raises(tenuto.EngineError, match=lost):
                reply.result()
        saved = paused.pause("memory")  # its tokens, and none of the zeros that stand in for its KV
        assert local.complete("a", **REQUEST).result().finish_reason == "length"

    with running_worker(port=process.address.partition(":")[2]), model:
        assert tenuto.restore(saved, **on(process.address)).result().tokens == expected


@pytest.mark.parametrize("architecture", ["llama", "qwen3next"])
def test_a_worker_may_be_lost_at_any_request(tiny, worker, architecture, monkeypatch):
    """From the greeting to the last step: each kind of request, after each kind that it follows."""
    send, sent, fatal = relay.Relay._send, defaultdict(lambda: [relay._HELLO]), None

    def send_or_break(self, connection, data):
        commands = sent[self]  # a former relay may still be passing on what needs no answer
        commands.append(data[0])
        if tuple(commands[-2:]) == fatal and not self.failure:
            connection.shutdown(socket.SHUT_RDWR)
        send(self, connection, data)

    def use():
        devices._relays.pop(worker, None)
        with placed(tiny(architecture), **on(worker)) as (model, _):
            logits(model)
            model.adopt(1, model.export(0))
            model.forward([Span(1, len(TOKENS), [7], 1)])
            return sent[devices._relays[worker]].copy()

    monkeypatch.setattr(relay.Relay, "_send", send_or_break)
    for fatal in dict.fromkeys(pairwise(use())):  # noqa: B007
        with pytest.raises(tenuto.EngineError, match="Lost the worker"):
            use()


def test_an_unreachable_worker_is_found_before_loading(tiny):
    events, address = [], closed_address().removeprefix("http://")
    with pytest.raises(
        tenuto.EngineError, match=f"Cannot reach the worker {address}.*tenuto worker"
    ):
        tenuto.load(tiny(), rpc=[address], progress=events.append)
    assert not events


@pytest.mark.parametrize(
    ("answer", "message"),
    [(b"", "one process at a time"), (b"HTTP/1.1 400 Bad Request\r\n\r\n", "is no worker")],
)
def test_a_busy_worker_and_another_kind_of_server(answer, message, monkeypatch):
    monkeypatch.setattr(relay, "GREETING_SECONDS", 10 if answer else 0.05)
    with socket.create_server(("127.0.0.1", 0)) as server:
        if answer:
            threading.Thread(target=lambda: server.accept()[0].sendall(answer)).start()
        with pytest.raises(tenuto.EngineError, match=message):
            devices.devices([f"127.0.0.1:{server.getsockname()[1]}"])


def test_a_build_without_workers_says_how_to_get_them(monkeypatch):
    monkeypatch.setattr(library, "address", lambda name: 0)
    with pytest.raises(tenuto.SettingsError, match=r"GGML_RPC=ON.*pip install.*llama-cpp-python=="):
        devices.devices([closed_address().removeprefix("http://")])


def test_a_gpu_that_fails_leaves_the_cpu_unless_it_was_asked_for(tiny, monkeypatch):
    gone = Device("GPU9", "unplugged", "gpu", 10**10, 10**10)
    monkeypatch.setattr(devices, "devices", lambda *_, **__: [gone])
    model, said = load(tiny())
    with model:
        assert "Using only the CPU" in said and "GPU9 is gone" in said
        assert model.complete("a", **REQUEST).result().exact
    with pytest.raises(tenuto.EngineError, match="GPU9 is gone"):
        tenuto.load(tiny(), gpu_layers=1)

    monkeypatch.setattr(devices, "devices", lambda *_, **__: [replace(gone, free_bytes=1000)])
    assert "no layer fits elsewhere: GPU9 has 1.0 KB free" in load(tiny())[1]
    with pytest.raises(tenuto.MemoryLimitError, match=r"GPU9 would need.*fewer --gpu-layers"):
        tenuto.load(tiny(), gpu_layers=1)

    monkeypatch.setattr(devices, "devices", lambda *_, **__: [])
    assert "finds no GPU" in load(tiny(), gpu_layers=1)[1]


def test_a_trial_is_remembered_by_the_kind_of_placement(tiny, worker):
    def tries(**options):
        events, header = [], read_header(tiny("granitemoe", "Q8_0"))
        trials.try_out(header, LoadOptions(**on(worker), **options), events.append)
        return any(isinstance(event, tenuto.Progress) for event in events)

    assert [tries(cpu_moe=1), tries(cpu_moe=2), tries()] == [True, False, True]


def test_a_worker_offers_its_limit_and_ends_at_ctrl_c(tiny):
    with running_worker("--memory-limit=300MB") as process:
        [device] = devices.devices([process.address], gpus=False)
        assert 250e6 < device.free_bytes <= device.total_bytes == 300e6
        port = process.address.partition(":")[2]
        command = [sys.executable, "-m", "tenuto", "worker", "--port", port]
        second = subprocess.run(command, capture_output=True, text=True)
        assert second.returncode == 1 and "address already in use" in second.stderr
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == -signal.SIGINT
        assert re.fullmatch(r"Offering CPU .*\n", process.stderr.read())


def test_a_worker_beyond_loopback_warns(monkeypatch, capsys):
    from tenuto.backend import worker as backend
    from tenuto.cli.worker import command

    class Unbound:
        def __init__(self, host, port, options):
            self.host, self.port, self.devices, self.wait = host, port, [], lambda: None

    monkeypatch.setattr(backend, "Worker", Unbound)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    command(host="0.0.0.0")
    assert "network that you trust" in capsys.readouterr().err


def test_a_pattern_matches_just_its_names():
    names = [f"blk.{i}.{kind}.weight" for i in range(12) for kind in ("a", "a_b")] + ["x.y", "x_y"]
    chosen = [*names[2:7], "x.y"]
    assert [name for name in names if re.search(pattern(chosen), name)] == chosen

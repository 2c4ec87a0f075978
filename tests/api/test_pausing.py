"""Pause, save and restore through the public API."""

import asyncio
import os
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

import tenuto
from support.replies import notices, paused_completion
from support.serving import eventually
from support.tiny import ARCHITECTURES, write_tiny
from tenuto.api import reply as reply_module
from tenuto.backend.weights_files import WeightsFiles
from tenuto.engine import runner
from tenuto.engine.saving import file, paused_store
from tenuto.hosting import host

PROMPT = "Once upon a time"
REQUEST = {"max_tokens": 400, "ignore_eos": True, "seed": 5, "repeat_penalty": 1.2}


@pytest.fixture
def model(tiny):
    with tenuto.load(tiny()) as loaded:
        yield loaded


def midway(model, **changes):
    return paused_completion(model, PROMPT, **REQUEST | changes)


def whole(model, **changes):
    return model.complete(PROMPT, **REQUEST | changes).result()


def paused_files():
    for thread in threading.enumerate():
        if thread.name.startswith("tenuto-paused"):
            eventually(lambda thread=thread: not thread.is_alive())
    return [saved.path for saved in tenuto.paused()]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("release", ["compute", "memory"])
def test_resuming_recomputes_nothing_and_changes_nothing(tiny, architecture, release):
    with tenuto.load(tiny(architecture)) as model:
        reply = midway(model)
        path = reply.pause(release)
        assert (model.stats().cells_used == 0) == (release == "memory")
        assert paused_files() == ([path] if release == "memory" else [])
        reply.resume()
        result = reply.result()
        assert model.stats().tokens_computed == result.timings.prompt_n + 399
        assert result.tokens == whole(model, cache_salt="cold").tokens
        assert (reply.pause(release), reply.resume(), reply.state) == (None, None, "done")
        assert paused_files() == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_another_process_finishes_it(tiny, architecture, tmp_path):
    with tenuto.load(tiny(architecture)) as model:
        midway(model).save(tmp_path / "story.tenuto")
        expected = whole(model)
    program = (
        "import sys, tenuto; result = tenuto.restore(sys.argv[1]).result(); "
        "print(result.tokens, result.timings.prompt_n)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "story.tenuto"])
    assert output.decode().strip() == f"{expected.tokens} 0"


def test_it_outlives_the_process_that_paused_it(tiny, model):
    program = """if True:
        import sys, tenuto
        model = tenuto.load(sys.argv[1], context=9000)
        def start():  # as in midway
            reply = model.complete("a", seed=1, ignore_eos=True, max_tokens=8000)
            reply._generation.reader_reached(1)
            return reply
        model._host.engine.call(start).result().pause("memory")
    """
    subprocess.run([sys.executable, "-c", program, tiny()], check=True, capture_output=True)
    [path] = paused_files()
    tenuto.restore(path).pause()  # dropped unfinished, which must not lose the file
    assert paused_files() == [path]
    assert (
        model.restore(path).result().tokens
        == model.complete("a", seed=1, ignore_eos=True).result().tokens
    )
    assert paused_files() == []


def test_it_outlives_its_model(tiny):
    with tenuto.load(tiny()) as model:
        kept, cancelled, lost, expected = midway(model), midway(model), midway(model), whole(model)
        (other := midway(model)).pause("memory")
        kept.pause("memory")
        cancelled.pause("memory")
    assert (kept.state, lost.state) == ("paused", "cancelled")
    cancelled.cancel()
    assert (cancelled.state, len(paused_files())) == ("cancelled", 2)
    kept.resume()
    other.resume()
    assert kept.control._host is other.control._host
    assert kept.result().tokens == expected.tokens
    assert kept.result().timings.prompt_n <= expected.timings.cache_n + 1


def test_everything_is_saved(model, tmp_path):
    settings = {"top_logprobs": 2, "logit_bias": {9: -float("inf")}, "max_tokens": 9, "stop": "zz"}
    reply = model.chat([{"role": "narrator", "content": "é", "name": "N"}], **settings)
    result = reply.result()
    reply.save(tmp_path / "saved")
    assert stat.S_IMODE((tmp_path / "saved").stat().st_mode) == 0o600
    assert vars(file.read_saved(tmp_path / "saved").sequence) == vars(reply.control._job.sequence)
    restored = model.restore(tmp_path / "saved")
    assert ("".join(restored), restored.result().logprobs) == (result.text, result.logprobs)


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_a_damaged_cache_is_recomputed(model, tmp_path, damage):
    midway(model).save(path := tmp_path / "saved")
    path.write_bytes(damage(path.read_bytes()))
    restored = tenuto.restore(path)
    assert "damaged" in notices(restored)
    assert restored.result().tokens == whole(model).tokens and restored.result().timings.prompt_n


def test_after_an_upgrade_it_is_recomputed(model, tmp_path, monkeypatch):
    midway(model).save(tmp_path / "saved")
    monkeypatch.setattr(host, "__version__", "99.0")
    restored = tenuto.restore(tmp_path / "saved")
    assert "another version" in notices(restored)
    assert restored.result().tokens == whole(model).tokens and restored.result().timings.prompt_n


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b"", "not a saved generation"),
        (lambda b: b[:15], "damaged"),
        (lambda b: b[:60], "damaged"),
        (lambda b: b.replace(b'"seed":5', b'"seed":6'), "damaged"),
        (lambda b: b[:12] + b"\xff" * 8 + b[20:], "damaged"),
        (lambda b: b[:8] + b"\x63" + b[9:], "format 99.*Upgrade"),
    ],
)
def test_a_damaged_record_is_refused(model, tmp_path, damage, message):
    midway(model).save(path := tmp_path / "saved")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tenuto.StorageError, match=message):
        tenuto.restore(path)


def test_only_the_same_weights_will_do(tmp_path):
    with tenuto.load(write_tiny(tmp_path / "a.gguf")) as model:
        reply, expected = midway(model), whole(model)
        (tmp_path / "a.gguf").rename(tmp_path / "moved.gguf")
        write_tiny(tmp_path / "a.gguf", seed=1)
        reply.save(tmp_path / "saved")
    with pytest.raises(tenuto.ModelFileError, match="other weights"):
        tenuto.restore(tmp_path / "saved")
    (tmp_path / "a.gguf").unlink()
    with pytest.raises(tenuto.ModelNotFoundError, match="no longer at"):
        tenuto.restore(tmp_path / "saved")
    assert (
        tenuto.restore(tmp_path / "saved", tmp_path / "moved.gguf").result().text == expected.text
    )


def test_over_the_disk_limit_it_says_so_and_still_resumes(tiny):
    seen = []
    with tenuto.load(tiny(), pause_disk_limit="1kB", progress=seen.append) as model:
        reply = midway(model)
        assert not file.read_saved(reply.pause("memory")).has_state
        assert "pause_disk_limit" in seen[-1].text
        reply.resume()
        assert reply.result().tokens == whole(model).tokens


def test_when_it_cannot_be_written_nothing_is_lost(model, monkeypatch):
    monkeypatch.setattr(paused_store, "MAX_FILES", 1)
    first, second = midway(model), midway(model)
    first.pause("memory")
    with pytest.raises(tenuto.LimitError, match="1 generations are paused in"):
        second.pause("memory")
    with pytest.raises(tenuto.StorageError, match="Cannot write"):
        second.save("/no/such/folder/saved")
    second.resume()
    assert second.result().tokens == whole(model).tokens


def test_an_expired_file_is_deleted_with_a_notice(model):
    old, new = midway(model), midway(model)
    path = old.pause("memory")
    os.utime(path, (time.time() - 8 * 86400,) * 2)
    assert [new.pause("memory")] == paused_files()
    old.resume()
    new.resume()
    assert "over 7 days" in notices(new) and "computing the tokens again" in notices(old)
    assert old.result().tokens == new.result().tokens


def test_a_second_pause_at_the_same_place_puts_off_the_expiry(model):
    old, new = midway(model), midway(model)
    path = old.pause("memory")
    os.utime(path, (time.time() - 8 * 86400,) * 2)
    assert old.pause("memory") == path
    assert {path, new.pause("memory")} == set(paused_files())


def test_nobody_waits_while_another_models_weights_are_hashed(model, tmp_path, monkeypatch):
    hashing, gate, digest = threading.Event(), threading.Event(), WeightsFiles._digest

    def slow(*arguments):
        hashing.set()
        gate.wait()
        return digest(*arguments)

    (quick := midway(model)).pause("memory")
    monkeypatch.setattr(WeightsFiles, "_digest", slow)
    monkeypatch.setattr(WeightsFiles, "may_be_overwritten", False)  # so its load does not hash it
    with tenuto.load(write_tiny(tmp_path / "new.gguf")) as other, ThreadPoolExecutor() as pool:
        pausing = pool.submit(midway(other).pause, "memory")
        try:
            assert hashing.wait(60)
            quick.resume()
            assert quick.result(timeout=30).finish_reason == "length"
            assert midway(model).pause("memory").exists()
        finally:
            gate.set()
        assert pausing.result().exists()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_forked_child_writes_while_its_parent_is_writing(model, tmp_path):
    midway(model).save(tmp_path / "saved")
    program = """if True:
        import os, signal, sys, threading
        from tenuto.core.options import Limits
        from tenuto.engine.saving import file, paused_store

        saved, writing, gate = file.read_saved(sys.argv[1]), threading.Event(), threading.Event()
        def put():
            one = paused_store.PausedFile(lambda: saved.origin, Limits(), print)
            one.put(saved.sequence, None)
            return one
        paused_store.write_saved = lambda *_: writing.set() or gate.wait()
        put()
        writing.wait()
        if not os.fork():
            signal.alarm(30)
            paused_store.write_saved = file.write_saved
            put().wait()
            os._exit(0)
        gate.set()
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "saved"], check=True)
    assert len(paused_files()) == 1


def test_reading_a_paused_reply_waits_and_warns_once(model, monkeypatch, caplog):
    monkeypatch.setattr(reply_module, "WARN_AFTER_SECONDS", 0.001)
    reply = midway(model)
    monkeypatch.setattr(reply_module, "monotonic", count().__next__)  # a second at each look
    with pytest.raises(TimeoutError, match="still paused"):
        reply.result(timeout=20)
    assert caplog.text.count("resume()") == 1


def test_a_reader_who_comes_back_gets_everything(model):
    reply = midway(model)
    reply.resume()
    while model.stats().paused == 0:
        pass
    assert reply.state == "paused"
    rest = "".join(reply)
    assert whole(model).text.endswith(rest) and reply.state == "done"


def test_a_reader_who_waits_for_a_long_prompt_is_not_behind(tiny, monkeypatch):
    monkeypatch.setattr(runner, "STEP_MS", 0)
    with tenuto.load(tiny(), context=4000) as model:
        reply = model.complete([9] * 3900, max_tokens=5, ignore_eos=True)
        next(reply.events())
        assert "".join(reply) == reply.result().text


def test_sixteen_neighbours_in_a_small_pool_change_nothing(tiny):
    with tenuto.load(tiny(), memory_limit="10.5MB", parallel=4) as model:
        assert model.stats().cells < 2500
        expected, paused = whole(model), midway(model)

        def crowd():  # between two steps, so that none has ended before the last has come
            others = [model.complete(f"Visitor {n}" * 9, **REQUEST) for n in range(16)]
            return others, model.complete(PROMPT, **REQUEST, cache_salt="cold")

        others, among_them = model._host.engine.call(crowd).result()
        assert all(other.result().finish_reason == "length" for other in others)
        assert len(paused_files()) == 1
        paused.resume()
        assert paused.result().tokens == among_them.result().tokens == expected.tokens


@pytest.mark.real
def test_a_voice_loop(smollm2):
    async def spoken(reply):
        return [phrase async for phrase in reply.phrases_async(pause=True)]

    with tenuto.load(smollm2) as model:
        request = {"seed": 1, "max_tokens": 70, "ignore_eos": True, "cache_salt": "voice"}
        reply, heard = model.chat("Tell me a story.", **request), []
        for phrase in reply.phrases(pause=True):
            before = model.stats()
            heard.append(phrase)
            assert model.stats() == before and before.running == 0
            if len(heard) == 2:
                break
        assert reply.state == "paused"
        heard += reply.phrases(pause=True)
        assert "".join(heard) == reply.result().text and len(heard[0]) < 50
        assert asyncio.run(spoken(model.chat("Tell me a story.", **request))) == heard

        interrupted = model.chat("Tell me a story.", **request)
        first = next(interrupted.phrases(pause=True))
        interrupted.resume()
        assert first + "".join(interrupted) == reply.result().text

        start = {"role": "assistant", "content": "".join(heard[:3]).rstrip()}
        story = [{"role": "user", "content": "Tell me a story."}, start]
        again = model.chat(story, max_tokens=1, cache_salt="voice")
        assert again.result().timings.prompt_n == 1

"""Conversations that have left their slots are found again, by those who may have them."""

import errno
import os
import shutil
import time
from dataclasses import replace

import pytest

from support.scripted import Rig, ScriptedModel, prompt_cache, result, solo
from tenuto.core.model import Capacity
from tenuto.decoding.pace import Pace
from tenuto.engine import runner
from tenuto.engine.prompts import cache, folder

LONG = [n % 251 for n in range(500)]
PIECES = Capacity(1024, 1024, slots=2, in_pieces=True)
WHOLE = Capacity(1024, 1024, slots=2, checkpoint_bytes=99)
either = pytest.mark.parametrize("capacity", [PIECES, WHOLE], ids=["pieces", "whole"])


def rig(capacity=PIECES, **options):
    model = ScriptedModel(capacity, rewinds=capacity.in_pieces)
    return Rig(model, prompts=prompt_cache(**options))


def left_on_disk(prompt, capacity=PIECES, *, options=(), **settings):
    answer = (first := rig(capacity, **dict(options))).run(prompt, **settings)
    first.cache.write_idle(bool, all_of_it=True)
    return answer


def cached(prompt, capacity=PIECES, **settings):
    """In a new engine, whose answer must be right."""
    answer = rig(capacity).run(prompt, **settings)
    assert answer.tokens == solo(prompt[:504]) or len(prompt) > 504
    assert answer.timings.cache_n + answer.timings.prompt_n == len(prompt)
    return answer.timings.cache_n


def files(home):
    return sorted(path for path in home.glob("prompts/*/*") if path.name != "model.json")


@either
def test_another_engine_goes_on_from_the_disk(capacity, home):
    left_on_disk(LONG, capacity)
    assert cached(LONG, capacity) == (499 if capacity.in_pieces else 492)
    assert not any(path.stat().st_mode & 0o077 for path in [*home.rglob("*"), home / "prompts"])


@either
def test_visitors_outnumber_the_slots_and_nothing_is_written_while_ram_lasts(capacity, home):
    busy = rig(capacity, in_ram_bytes=10**6)
    turns = [[n] * 40 for n in range(9)]
    turns = [[*prompt, *busy.run(prompt, cache_salt="s").tokens, 7, 7] for prompt in turns]
    assert [busy.run(prompt, cache_salt="s").timings.prompt_n for prompt in turns] == [3] * 9
    assert not files(home)


@either
def test_the_rules_of_sharing_hold_on_disk(capacity, home):
    left_on_disk(LONG, capacity, user="ann@example.org", system=300)
    left_on_disk(LONG[::-1], capacity, cache_salt="open sesame")
    assert cached(LONG, capacity, user="bob", system=300) == 300
    assert cached(LONG, capacity, user="ann@example.org", system=300) > 490
    assert cached(LONG[::-1], capacity) == cached(LONG[::-1], capacity, cache_salt="guess") == 0
    assert not any(word in f.read_bytes() for f in files(home) for word in (b"sesame", b"ann@"))


def test_a_guess_gains_nothing_token_by_token():
    left_on_disk(LONG)
    assert {cached([*LONG[:right], 255, 255]) for right in range(260, 280)} == {256}


def test_a_next_turn_writes_only_what_is_new(home):
    answer = left_on_disk(LONG, cache_salt="s")
    before = {path: path.stat().st_ino for path in files(home)}
    left_on_disk([*LONG, *answer.tokens, *[9] * 20], cache_salt="s")
    after = {path: path.stat().st_ino for path in files(home)}
    assert (len(before), len(before.items() & after.items()), len(after)) == (5, 3, 6)


@either
@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "swap"])
def test_any_damaged_file_costs_only_time(capacity, damage, home):
    left_on_disk(LONG, capacity)
    whole, counts = {path: path.read_bytes() for path in files(home)}, []
    for path, data in whole.items():
        other = next(d for d in whole.values() if d != data)
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        path.write_bytes({"flip": flipped, "cut": data[:9], "swap": other}.get(damage, b""))
        if damage == "delete":
            path.unlink()
        counts.append(cached(LONG, capacity))
        for path, data in whole.items():
            path.write_bytes(data)
    assert sorted(counts) == ([0, 0, 128, 256, 384] if capacity.in_pieces else [0, 0, 0])


def test_what_was_damaged_is_written_again(home):
    left_on_disk(LONG)
    for path in files(home):
        if path.suffix == ".cells":
            path.write_bytes(path.read_bytes()[:-1])
    left_on_disk(LONG)
    assert cached(LONG) == 499


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_fails_no_answer(number, monkeypatch, home, caplog):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(folder, "open", refuse, raising=False)
    busy = rig()
    assert all(busy.run([n] * 50).tokens == solo([n] * 50) for n in (1, 2, 3, 4, 1))
    assert (files(home), len(caplog.records)) == ([], 1)


def test_the_last_of_a_disk_is_left_to_others(monkeypatch, home):
    nearly_full = shutil.disk_usage("/")._replace(free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    left_on_disk(LONG)
    assert not files(home)


def test_the_limit_is_for_all_models_and_spares_the_latest(home):
    for n in range(12):
        left_on_disk([n, *LONG], options={"limit_bytes": 20_000, "key": f"model{n % 3}"})
        assert sum(one.size_bytes for one in folder.kept()) <= 20_000
    again = rig(key="model2")
    assert [again.run([n, *LONG]).timings.cache_n for n in (11, 2)] == [500, 0]


def test_of_a_conversation_beyond_the_limit_the_start_is_kept():
    left_on_disk(LONG, options={"limit_bytes": 4000, "cell_bytes": 10})
    assert cached(LONG) == 256


def test_a_week_unused_is_the_end(home):
    left_on_disk(LONG)
    for path in files(home):
        os.utime(path, (then := time.time() - 7.1 * 86400, then))
    assert (cached(LONG), list(home.glob("prompts/*"))) == (0, [])


def test_the_oldest_go_when_there_are_too_many(monkeypatch, home):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    busy = rig()
    for n in range(9):
        busy.run([n] * 50)
    assert len(files(home)) == 6


def test_nothing_is_loaded_that_is_quicker_to_read():
    left_on_disk(LONG)
    (pace := Pace()).reading_ns = 1
    slow = rig(pace=pace)
    slow.cache.prompts.copies._disk_speed = 1e6
    assert slow.run(LONG).timings.cache_n == 0


def test_others_go_on_while_a_long_one_is_loaded(monkeypatch):
    left_on_disk(LONG)
    monkeypatch.setattr(runner, "SHARED_STEP_MS", 0)
    busy = rig()
    writing = busy.submit([1], max_tokens=20)
    busy.steps(1)
    loading = busy.submit(LONG)
    busy.steps(3)
    assert (len(writing.sequence.answer), len(loading.sequence.answer)) == (4, 0)
    busy.finish()
    assert (result(loading).timings.cache_n, result(loading).tokens) == (499, solo(LONG))


def test_an_interrupted_write_goes_on_and_a_short_chat_waits_for_the_close(home):
    idle, asked = rig(), iter([False, False, True])
    idle.run(LONG)
    idle.run([3] * 50)
    assert not idle.cache.write_idle(lambda: next(asked), all_of_it=False)
    assert len(files(home)) == 2
    assert idle.cache.write_idle(bool, all_of_it=False)
    assert (cached(LONG), cached([3] * 50)) == (499, 0)


def test_a_whole_one_that_the_pool_has_no_room_for_stays_for_later():
    left_on_disk(LONG, WHOLE, system=300)
    small = replace(WHOLE, cells=400)
    assert cached([*LONG[:300], 1], small, system=300) == 0
    assert cached([*LONG[:300], 1], WHOLE, system=300) == 300

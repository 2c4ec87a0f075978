"""Whatever happens around it, a generation equals its solo run, nothing leaks, and all finish."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from support.scripted import Rig, ScriptedModel, prompt_cache, result
from support.tiny import ARCHITECTURES
from tenuto.backend import kernels
from tenuto.backend.llama import LlamaModel
from tenuto.backend.weights import Weights
from tenuto.core.model import Capacity
from tenuto.core.sequence import Sequence
from tenuto.core.settings import Settings
from tenuto.engine.job import Pause
from tenuto.formats.header import read_header
from tenuto.memory.placement import Placement

CAPACITY = Capacity(128, 256, slots=3, step_tokens=24, checkpoint_bytes=2**20)

# Made of a few pieces, so that many share a start.
PROMPTS = st.lists(st.sampled_from([(5,), (6,) * 9, tuple(range(10, 35))]), min_size=1, max_size=4)
SETTINGS = st.builds(
    Settings,
    temperature=st.sampled_from([0, 1]),
    repeat_penalty=st.sampled_from([1, 1.5]),
    priority=st.integers(0, 1),
    cache_salt=st.sampled_from([None, None, "other"]),
    logprobs=st.just(True),  # which show a difference in any bit of the logits
    ignore_eos=st.just(True),
)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr("tenuto.engine.prompts.entry.PIECE_TOKENS", 16)


def machine(model, referee):
    """`referee` is a model of the same weights, for the solo runs."""

    def emptied(model, prompts=None):
        for slot in range(model.capacity.slots):
            model.rewind(slot, 0)
        return Rig(model, prompts=prompts)

    @cache
    def solo(prompt, max_tokens, temperature, repeat_penalty):
        rig, settings = emptied(referee), {"logprobs": True, "ignore_eos": True}
        job = rig.submit(
            prompt, max_tokens, temperature=temperature, repeat_penalty=repeat_penalty, **settings
        )
        while rig.engine.step():
            pass
        return result(job).logprobs

    class Machine(RuleBasedStateMachine):
        jobs = Bundle("jobs")

        def __init__(self):
            super().__init__()
            self.prompts = prompt_cache(in_ram_bytes=2 * len(model.export(0)) + 500)
            self.prompts.clear()
            self.rig, self.all, self.cancelled = emptied(model, self.prompts), [], set()

        def start(self, sequence, state=None):
            self.all.append(self.rig.restore(sequence, state, slow=len(self.all) % 2))
            return self.all[-1]

        @rule(target=jobs, pieces=PROMPTS, chosen=SETTINGS, length=st.sampled_from([3, 25]))
        def submit(self, pieces, chosen, length):
            return self.start(Sequence(sum(pieces, ()), chosen, 0, length))

        @rule(target=jobs, job=jobs, cut=st.integers(0, 12))
        def next_turn(self, job, cut):
            tokens = job.sequence.tokens[: max(1, min(110, len(job.sequence.tokens) - cut))]
            return self.start(Sequence((*tokens, 7), job.sequence.settings, 0, 6))

        @rule(target=jobs, job=jobs, with_state=st.booleans())
        def restore(self, job, with_state):
            sequence, state = self.rig.engine.snapshot(job)
            return self.start(sequence, state if with_state else None)

        @rule(count=st.integers(1, 12))
        def step(self, count):
            before = {job: len(job.sequence.tokens) for job in self.all if Pause.USER in job.pauses}
            self.rig.steps(count)
            assert all(len(job.sequence.tokens) == length for job, length in before.items())

        @rule(job=jobs, evict=st.booleans())
        def pause(self, job, evict):
            self.rig.pause(job)
            if evict:
                self.rig.engine.swap_out(job)

        @rule(job=jobs)
        def resume(self, job):
            self.rig.resume(job)

        @rule(job=jobs)
        def finish_loading(self, job):
            if Pause.LOADING in job.pauses:
                job.swap.deliver()
                self.rig.engine._commands.obey()

        @rule(job=jobs)
        def cancel(self, job):
            self.cancelled.add(job)
            self.rig.engine.cancel(job)

        @rule(lost=st.none() | st.integers(0, 50))
        def leave_the_pool(self, lost):
            self.rig.cache.write_idle(bool, all_of_it=True)
            self.rig.cache._evict_down_to(0)
            if lost and (
                names := sorted(n for n in self.prompts.copies.names() if "json" not in n)
            ):
                self.prompts.copies.delete(names[lost % len(names)])

        @invariant()
        def cells_are_accounted_for(self):
            assert self.rig.cache.cells_used <= CAPACITY.cells
            if isinstance(model, ScriptedModel):
                assert self.rig.cache.cells_used == model.cells_used

        def teardown(self):
            for job in self.all:
                self.resume(job)
                self.finish_loading(job)
            self.rig.steps(2000)
            assert self.rig.cache.slots_taken == self.rig.engine.stats().paused == 0
            for job in self.all:
                made, got = job.sequence, result(job).logprobs
                chosen = made.settings.temperature, made.settings.repeat_penalty
                expected = solo(made.prompt, made.max_tokens, *chosen)
                assert got == (expected[: len(got)] if job in self.cancelled else expected)

    return Machine


@pytest.mark.parametrize("rewinds", [True, False])
def test_on_a_scripted_model(rewinds):
    models = (
        ScriptedModel(replace(CAPACITY, in_pieces=rewinds), rewinds=rewinds) for _ in range(2)
    )
    run_state_machine_as_test(machine(*models), settings=settings(max_examples=100))


def on_libllama(path, **budget):
    with ExitStack() as owned:
        placement = Placement(kernels.instruction_set())
        weights = owned.enter_context(closing(Weights(read_header(path), placement)))
        capacity = replace(
            CAPACITY, window=weights.window, in_pieces=weights.remembered_tokens is None
        )
        models = [owned.enter_context(closing(LlamaModel(weights, capacity, n))) for n in (2, 1)]
        run_state_machine_as_test(machine(*models), settings=settings(**budget))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_on_each_kind_of_state(tiny, architecture):
    on_libllama(tiny(architecture), max_examples=25)


@pytest.mark.real
def test_on_a_real_model(smollm2):
    on_libllama(smollm2, max_examples=4, stateful_step_count=25)

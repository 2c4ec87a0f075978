"""Divides one load's memory. The loader, the server and `tenuto plan` all read its Plan.

header -> Profile (where the weights go) -> plan() -> Plan (the KV pools) -> its Forecast
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Unpack

from tenuto.core import forks
from tenuto.core.errors import MemoryLimitError
from tenuto.core.model import Capacity
from tenuto.core.options import MAX_PARALLEL, LoadChanges, LoadOptions
from tenuto.formats.header import Header
from tenuto.hardware.machine import Machine
from tenuto.memory.forecast import Forecast, forecast
from tenuto.memory.pool import PlannedModel, Resources, plan_pool, stretched, with_capacity
from tenuto.memory.profile import Profile, budget_bytes, estimate
from tenuto.memory.sizes import DEFAULT_CONTEXT, LEAST_CONTEXT, trained_context
from tenuto.memory.teams import TeamProfile, divide


@dataclass(frozen=True)
class Plan:
    machine: Machine
    options: LoadOptions
    main: PlannedModel
    partners: tuple[PlannedModel, ...] = ()  # those for which there is room
    in_turn: bool = False  # only one model at a time is in memory
    embedder_bytes: int = 0
    notices: tuple[str, ...] = ()  # of what the user may not expect
    refusal: str | None = None  # why it cannot be loaded

    @cached_property
    def forecast(self) -> Forecast:
        """Of the main model, with the threads and NUMA nodes on which it is fastest."""
        return forecast(self.main, self.machine, self.options)

    @property
    def header(self) -> Header:
        return self.main.header

    @property
    def context(self) -> int:
        return self.main.capacity.context

    @property
    def least_context(self) -> int:
        """A long default gives way when memory is wanted for something else."""
        return self.options.context or min(self.context, DEFAULT_CONTEXT)

    @property
    def budget_bytes(self) -> int:
        return budget_bytes(self.machine, self.options)

    @property
    def reserved_bytes(self) -> int:
        """The most RAM that all its models take."""
        sizes = [model.reserved_bytes for model in (self.main, *self.partners)]
        return (max(sizes) if self.in_turn else sum(sizes)) + self.embedder_bytes

    @property
    def least_bytes(self) -> int:
        """The lowest budget in which all its models would keep `least_context`."""
        models, reserved = (self.main, *self.partners), self.reserved_bytes
        if self.in_turn or any(model.split.devices or model.placement.mapped for model in models):
            return reserved
        sizes = (
            model.least_bytes(min(model.capacity.context, self.least_context), reserved)
            for model in models
        )
        return min(reserved, sum(sizes) + self.embedder_bytes)

    @property
    def fits(self) -> bool:
        """In the memory that is free, without paging, however high --memory-limit may be."""
        in_ram = self.forecast.memory_bytes <= self.machine.memory.available_bytes
        return in_ram and not (self.main.placement.mapped or self.refusal)

    def checked(self) -> "Plan":
        if self.refusal:
            raise MemoryLimitError(self.refusal)
        return self

    def changed(
        self,
        header: Header | None = None,
        machine: Machine | None = None,
        **changes: Unpack[LoadChanges],
    ) -> "Plan":
        """What if the main model were another build, or had another machine or other options?"""
        options, slots = replace(self.options, **changes), self.main.capacity.slots
        return plan(
            header or self.header,
            machine or self.machine,
            options,
            slots,
            None,
            self.main.encoder_bytes,
        )


forks.in_child(partial(forks.unlock_cached_properties, Plan))


def plan(
    model: Profile | Header,
    machine: Machine,
    options: LoadOptions,
    parallel: int = 1,
    team: TeamProfile | None = None,
    encoder_bytes: int = 0,
) -> Plan:
    """For `parallel` conversations at once. What cannot fit gets a Plan too, with a `refusal`."""
    profile = estimate(model, machine, options) if isinstance(model, Header) else model
    if profile.head or (team and team.unasked):  # these only save time, so they must do no harm
        needed = None if team and team.unasked else team
        plain = plan(profile.with_head(None), machine, options, parallel, needed, encoder_bytes)
        helped = replace(profile, encoder_bytes=plain.main.encoder_bytes)
        planned = _plan(helped, machine, options, parallel, team)
        is_cut = planned.refusal or planned.in_turn or planned.context < plain.least_context
        is_whole = len(planned.partners) == len(plain.partners) + (needed is not team)
        has_spare_slot = not profile.head or parallel < MAX_PARALLEL
        return (
            replace(planned, notices=plain.notices)
            if is_whole and has_spare_slot and not is_cut
            else plain
        )
    planned = _plan(replace(profile, encoder_bytes=encoder_bytes), machine, options, parallel, team)
    if not (encoder_bytes and (planned.refusal or planned.in_turn)):
        return planned
    blind = _plan(replace(profile, encoder_bytes=0), machine, options, parallel, team)
    return replace(
        blind, notices=(*blind.notices, "Memory is too short for this model to read images.")
    )


def _plan(
    profile: Profile,
    machine: Machine,
    options: LoadOptions,
    parallel: int,
    team: TeamProfile | None,
) -> Plan:
    if team:
        profile, team = profile.untrimmed(), team.each(Profile.untrimmed)
    threads = options.threads or machine.threads
    resources = Resources(
        budget_bytes(machine, options), threads, parallel, options.prompt_cache_bytes > 0
    )
    try:
        main = plan_pool(profile, options.context, resources)
        notices = _on_context(main, options)
        if parallel > 1 and not profile.batches:
            notices += ("llama.cpp cannot batch this model, so its conversations will take turns.",)
        if not team:
            return Plan(
                machine, options, main if options.context else stretched(main), notices=notices
            )
        division = divide(main, team, resources, fixed_context=options.context is not None)
        if division.notices and any(model.placement.widens for model in division.models):
            return _plan(
                profile.narrowed(), machine, options, parallel, team.each(Profile.narrowed)
            )
    except MemoryLimitError as error:
        context = options.context or trained_context(profile.header, LEAST_CONTEXT)
        main = with_capacity(profile, Capacity(context, context), resources)
        return Plan(machine, options, main, refusal=str(error))
    (main, *partners), in_turn, more = division
    main = main if options.context or team.writers else stretched(main)
    return Plan(
        machine, options, main, tuple(partners), in_turn, team.embedder_bytes, notices + more
    )


def _on_context(model: PlannedModel, options: LoadOptions) -> tuple[str, ...]:
    context = model.capacity.context
    if (own := trained_context(model.header, context)) < context:
        return (f"This model was trained for {own} tokens, and may write nonsense beyond.",)
    if options.context is None and context < trained_context(model.header):
        return (f"Memory allows a context of only {context} tokens.",)
    return ()

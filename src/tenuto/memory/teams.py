"""Divides one budget among the models of a team."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tenuto.core.errors import MemoryLimitError
from tenuto.core.units import format_bytes
from tenuto.memory.pool import PlannedModel, Resources, plan_pool
from tenuto.memory.profile import Profile
from tenuto.memory.sizes import trained_context

_LEAST_CONTEXT = 2048  # that a default is halved to, before the models must take turns


class TeamProfile(NamedTuple):
    """The models beside the main one."""

    writers: Sequence[Profile] = ()  # they decide the text, so they must be loaded
    drafters: Sequence[Profile] = ()  # they only save time, so they are left out if room is short
    embedder_bytes: int = 0
    unasked: bool = False  # it has only a drafter, which nobody named

    def each(self, change: Callable[[Profile], Profile]) -> "TeamProfile":
        writers, drafters = (list(map(change, kind)) for kind in (self.writers, self.drafters))
        return self._replace(writers=writers, drafters=drafters)


class Division(NamedTuple):
    models: Sequence[PlannedModel]  # the main one first
    in_turn: bool = False  # only one at a time is in memory
    notices: tuple[str, ...] = ()


def divide(
    main: PlannedModel, team: TeamProfile, resources: Resources, *, fixed_context: bool
) -> Division:
    """`main` is planned as if it were alone. Writers may cost it context, and drafters may not."""
    context = main.capacity.context
    shared = resources._replace(budget_bytes=resources.budget_bytes - team.embedder_bytes)
    alone = [main, *(plan_partner(writer, context, resources) for writer in team.writers)]
    models = _side_by_side(alone, context, shared) if team.writers else alone
    while not models:
        if fixed_context or context <= _LEAST_CONTEXT:
            return Division(alone, True, (_warning_of_turns(alone, shared.budget_bytes),))
        context = max(context // 2, _LEAST_CONTEXT)
        models = _side_by_side(alone, context, shared)
    for drafter in team.drafters:
        with suppress(MemoryLimitError):
            more = [*models, plan_partner(drafter, context, resources)]
            models = _side_by_side(more, context, shared) or models
    shortened = f"Memory allows this team a context of only {context} tokens."
    return Division(models, notices=(shortened,) if context < main.capacity.context else ())


def plan_partner(profile: Profile, context: int, resources: Resources) -> PlannedModel:
    """As if it were alone, for the main model's `context`."""
    return plan_pool(profile, trained_context(profile.header, context), resources)


def _side_by_side(
    models: Sequence[PlannedModel], context: int, resources: Resources
) -> list[PlannedModel]:
    """Each gets what one conversation needs, and equally many cells of the rest. Empty if they do
    not fit."""
    contexts = [context, *(trained_context(model.header, context) for model in models[1:])]
    pairs = list(zip(models, contexts, strict=True))
    least = [model.least_bytes(own, resources.budget_bytes) for model, own in pairs]
    costs = [max(model.state.cell_bytes, 1) for model in models]
    if (spare_bytes := resources.budget_bytes - sum(least)) < 0:
        return []
    shares = [n + spare_bytes * cost // sum(costs) for n, cost in zip(least, costs, strict=True)]
    with suppress(MemoryLimitError):
        return [
            plan_pool(model, own, resources._replace(budget_bytes=share))
            for (model, own), share in zip(pairs, shares, strict=True)
        ]
    return []


def _warning_of_turns(models: Sequence[PlannedModel], budget_bytes: int) -> str:
    largest_bytes = max(model.header.size_bytes for model in models)
    return (
        f"This team does not fit in the {format_bytes(budget_bytes)} that may be used, so its "
        "models are loaded in turn, and none makes drafts. Each change of writer reads up to "
        f"{format_bytes(largest_bytes)} again, which is slow. Choose smaller models or a smaller "
        "--context, or raise --memory-limit."
    )

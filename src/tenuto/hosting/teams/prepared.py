"""The load of a main model with partners."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from tenuto.core.errors import TenutoError
from tenuto.core.events import Notice, Report
from tenuto.engine.engine import Engine
from tenuto.formats.header import read_header
from tenuto.hardware import numa
from tenuto.hosting.encoder import memory_needed
from tenuto.hosting.host import Host
from tenuto.hosting.partners import distinct
from tenuto.hosting.performance.expectation import expect, placed
from tenuto.hosting.prepared import PreparedLoad
from tenuto.hosting.teams import members
from tenuto.hosting.teams.in_turn import OneAtATime, loaded_in_turn
from tenuto.memory.planner import Plan
from tenuto.memory.profile import Profile
from tenuto.memory.teams import TeamProfile
from tenuto.store.entry import StoredModel


@dataclass(frozen=True, kw_only=True)
class PreparedTeam(PreparedLoad):
    profiles: Mapping[StoredModel, Profile]  # of the writers, and then of the drafters
    auto_drafter: StoredModel | None

    def start(self, plan: Plan, report: Report) -> Host:
        host = self._start_in_turn(plan, report) if plan.in_turn else super().start(plan, report)
        planned = {model.header.paths: model for model in plan.partners}
        with numa.applied(plan.forecast.numa), ExitStack() as on_failure:
            on_failure.callback(host.close)
            for stored, profile in self.profiles.items():
                if model := planned.get(profile.header.paths):
                    members.add(host, stored, model, report)
                elif stored in self.partners.drafters and not plan.in_turn:
                    way_out = "Choose a smaller --context, or raise --memory-limit."
                    name = stored.entry.name
                    report(Notice(f"There is no room for {name} to make drafts. {way_out}"))
            members.add_embedder(host, self.partners, report)
            if self.auto_drafter and not plan.in_turn:
                host.auto_drafter = host.models.get(self.auto_drafter.key)
            on_failure.pop_all()
        return host

    def _start_in_turn(self, plan: Plan, report: Report) -> Host:
        expect(plan, report)  # for its warnings: steps that load a model cannot be held to it
        if self.former:
            self.former.close()
        with placed(plan), ExitStack() as owned:
            main = loaded_in_turn(self.stored, self.files, plan.main, plan, owned)
            engine = Engine(self.limits, rotation=OneAtATime())
            return Host(plan, main, engine, owned, self.partners)


def prepare_team(
    load: PreparedLoad, drafters: list[StoredModel], found: StoredModel | None, report: Report
) -> PreparedTeam:
    """Runs the partners' trials, on the main model's kernels. `found` is a drafter that nobody
    named, so it is dropped without a word if it does not suit."""
    partners, options = load.partners, load.profile.with_its_kernels(load.options)

    def tried(stored: StoredModel) -> Profile:
        return members.try_partner(stored, options, report)[0]

    writers = {stored: tried(stored) for stored in distinct(partners.writers, but=[load.stored])}
    profiles = {stored: tried(stored) for stored in distinct(drafters, but=[load.stored, *writers])}
    for stored in distinct([found] if found else [], but=[load.stored, *writers, *profiles]):
        with suppress(TenutoError):
            profiles[stored] = tried(stored)
    entry = partners.embedder and partners.embedder.entry
    embedder_bytes = memory_needed(entry, read_header(entry.path)) if entry else 0
    unasked = not (partners.writers or drafters or entry)
    team = TeamProfile([*writers.values()], [*profiles.values()], embedder_bytes, unasked)
    load = replace(load, team=team)
    return PreparedTeam(**vars(load), profiles=writers | profiles, auto_drafter=found)

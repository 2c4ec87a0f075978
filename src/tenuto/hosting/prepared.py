"""A load that can be planned, and then started. Nothing of it is in memory yet."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Unpack

from tenuto.backend.weights_files import WeightsFiles
from tenuto.core.errors import ModelFileError
from tenuto.core.events import Report
from tenuto.core.options import Limits, LoadChanges, LoadOptions
from tenuto.engine.engine import Engine
from tenuto.formats.header import Header, read_header
from tenuto.hardware.machine import Machine
from tenuto.hosting.host import Host
from tenuto.hosting.partners import Partners
from tenuto.hosting.performance.expectation import expect, placed
from tenuto.hosting.performance.monitor import SpeedMonitor
from tenuto.hosting.performance.this_machine import read_this_machine, respecting
from tenuto.hosting.running import RunningModel, SharedWeights, load_weights, open_pool
from tenuto.hosting.trials import try_out
from tenuto.memory import planner
from tenuto.memory.encoder import encoder_bytes
from tenuto.memory.planner import Plan
from tenuto.memory.profile import Profile
from tenuto.memory.teams import TeamProfile
from tenuto.store.entry import ModelEntry, StoredModel


@dataclass(frozen=True)
class PreparedLoad:
    stored: StoredModel
    files: WeightsFiles
    profile: Profile
    machine: Machine
    options: LoadOptions
    limits: Limits
    former: Host | None = None  # `start` closes it, and takes its weights over
    partners: Partners = field(default_factory=Partners)  # that were asked for
    team: TeamProfile | None = None  # what the planner must know of them
    encoder_bytes: int = 0

    def plan(self, **changes: Unpack[LoadChanges]) -> Plan:
        """With `changes`, what it would be with other options. The weights stay where they are."""
        options = replace(self.options, **changes)
        parallel, team = self.limits.parallel, self.team
        return planner.plan(self.profile, self.machine, options, parallel, team, self.encoder_bytes)

    def start(self, plan: Plan, report: Report) -> Host:
        expectation = expect(plan, report)
        engine = Engine(self.limits, SpeedMonitor(expectation))
        with placed(plan), ExitStack() as owned:
            shared = self._hold_weights(plan, owned, report)
            pool = owned.enter_context(open_pool(shared.weights, plan.main, plan))
            vocabulary = shared.weights.vocabulary
            main = RunningModel(self.stored, self.files, plan.main, pool, vocabulary, shared)
            if expectation.measured:  # then the first step need not be a short one, to learn that
                main.decoding.pace.reading_ns = int(1e9 / plan.forecast.prompt_tokens_per_second)
            return Host(plan, main, engine, owned, self.partners)

    def _hold_weights(self, plan: Plan, owned: ExitStack, report: Report) -> SharedWeights:
        """The former host's pool is freed before anything new is allocated."""
        former = self.former and self.former.main
        same = former and former.planned.placement == plan.main.placement
        shared = former.shared if former and same else None
        if shared:
            owned.enter_context(shared)
        if self.former:
            self.former.close()
        nodes = plan.forecast.numa.nodes_with_rows
        return shared or owned.enter_context(
            SharedWeights(load_weights(plan.main, self.files, report, nodes))
        )


def prepare(
    entry: ModelEntry,
    options: LoadOptions,
    limits: Limits,
    report: Report,
    former: Host | None = None,
) -> PreparedLoad:
    """Raises if the model cannot be run. A `former` host of the same file spares it the trial."""
    profile: Profile
    if former:
        files, profile = former.main.files, former.plan.main
        machine = read_this_machine(former.plan.machine.devices)
    else:
        header = read_header(entry.path)
        files = WeightsFiles(header.paths)
        profile, machine = try_out(header, options, report)
    stored = StoredModel.of(entry)
    load = PreparedLoad(stored, files, profile, machine, respecting(options), limits, former)
    return replace(load, encoder_bytes=encoder_bytes_of(entry, profile.header))


def encoder_bytes_of(entry: ModelEntry, header: Header) -> int:
    """A projector that cannot be read is no reason to refuse text."""
    try:
        return encoder_bytes(read_header(entry.projector) if entry.projector else header)
    except ModelFileError:
        return 1  # the first image will tell why

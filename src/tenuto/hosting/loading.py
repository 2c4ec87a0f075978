"""From a model in the store to a running Host: prepare, plan, start."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tenuto.core.events import Notice, Report, ignore
from tenuto.core.options import Limits, LoadOptions
from tenuto.hosting.host import Host
from tenuto.hosting.partners import Partners, auto_drafter
from tenuto.hosting.performance.expectation import measured_for
from tenuto.hosting.prepared import PreparedLoad, prepare
from tenuto.hosting.teams.prepared import prepare_team
from tenuto.store import ModelEntry


def load_host(
    entry: ModelEntry,
    options: LoadOptions,
    limits: Limits,
    partners: Partners,
    report: Report = ignore,
    former: Host | None = None,
) -> Host:
    """`former` is closed, and hands its weights over to a pool with the new `options`."""
    load = prepare(entry, options, limits, report, former)
    load = replace(load, machine=measured_for(load.profile, load.machine))
    load = with_partners(load, partners, report)
    plan = load.plan().checked()
    for text in plan.notices:
        report(Notice(text))
    return load.start(plan, report)


def with_partners(load: PreparedLoad, partners: Partners, report: Report) -> PreparedLoad:
    """A team's load, if any other model is named, or a drafter is wanted and found."""
    load, profile = replace(load, partners=partners), load.profile
    may_draft = partners.auto and profile.exact and profile.state.rewinds
    found = auto_drafter(profile.header) if may_draft else None
    return prepare_team(load, found, report) if found or partners.names_models else load


@contextmanager
def reopened(closed: Host) -> Iterator[Host]:
    """One new copy serves all the generations that have outlived a host. Its files may hold other
    weights by now, so it is only kept for them if the block accepts it."""
    with closed.lock:
        if (host := closed.successor()) is None or host.is_dead:
            limits, partners = closed.engine.limits, closed.partners.current()
            host = load_host(closed.entry, closed.options, limits, partners)
        yield host
        closed.successor = weakref.ref(host)

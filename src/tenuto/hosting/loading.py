"""From a model in the store to a running Host: prepare, plan, start."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from tenuto.backend.head_trial import try_head
from tenuto.core.errors import TenutoError, UnsupportedModelError
from tenuto.core.events import Notice, Report, ignore
from tenuto.core.options import Limits, LoadOptions
from tenuto.formats.head import head_fits, is_only_head
from tenuto.formats.header import Header, read_header
from tenuto.hosting.host import Host
from tenuto.hosting.partners import Partners
from tenuto.hosting.performance.expectation import measured_for
from tenuto.hosting.prepared import PreparedLoad, prepare
from tenuto.hosting.teams.prepared import prepare_team
from tenuto.store import ModelEntry, Store, drafters
from tenuto.store.entry import StoredModel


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
    if load.profile.head and not (plan.main.head or partners.auto):
        report(Notice("There is no room for the draft head. Raise --memory-limit."))
    return load.start(plan, report)


def with_partners(load: PreparedLoad, partners: Partners, report: Report) -> PreparedLoad:
    """With a draft head, or as a team's load, if one is named, or is wanted and found."""
    profile = load.profile
    headers = {stored: read_header(stored.entry.path) for stored in partners.drafters}
    small = [stored for stored, header in headers.items() if not is_only_head(header)]
    head = next(filter(is_only_head, headers.values()), None)
    found = None
    if head:
        _check_head(load, head, report)
    for choice in drafters.usable(profile, Store()) if partners.auto and not head else ():
        with suppress(TenutoError):  # nobody named it
            assert choice.path
            if choice.kind == "head":
                head = _check_head(load, read_header(choice.path), report)
            else:
                found = StoredModel.of(ModelEntry(choice.name, choice.path, choice.name))
            break
    load = replace(load, partners=partners, profile=profile.with_head(head))
    is_team = small or found or partners.writers or partners.embedder
    return prepare_team(load, small, found, report) if is_team else load


def _check_head(load: PreparedLoad, head: Header, report: Report) -> Header:
    header, placement = load.profile.header, load.profile.placement
    if not head_fits(head, header):
        raise UnsupportedModelError(
            f"{head.paths[0]} is the draft head of another model than {load.stored.entry.name}. "
            "`tenuto pull MODEL --draft` fetches one that fits."
        )
    if not (placement.instruction_set and load.profile.runs_heads):
        raise UnsupportedModelError(
            "A draft head runs only on Tenuto's kernels, with all of its model in RAM. "
            "Choose --device cpu, or --draft ngram."
        )
    try_head(header, head, placement.instruction_set, load.options.cache_type, report)
    return head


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

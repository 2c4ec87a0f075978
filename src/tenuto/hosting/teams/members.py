"""Adds partners to a running host: at its start, or when a request names them."""

from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial

from tenuto.backend.weights_files import WeightsFiles
from tenuto.core.errors import MemoryLimitError, UnsupportedModelError
from tenuto.core.events import Progress, Report, ignore
from tenuto.core.options import LoadOptions
from tenuto.core.team import Specialist
from tenuto.decoding.topics import Topics
from tenuto.formats.header import read_header
from tenuto.hardware.machine import Machine
from tenuto.hosting.embedder import Embedder, kind_of
from tenuto.hosting.host import Host
from tenuto.hosting.partners import Partners
from tenuto.hosting.prompts import prompt_cache_for
from tenuto.hosting.running import RunningModel, SharedWeights, load_weights, open_pool
from tenuto.hosting.teams.in_turn import loaded_in_turn
from tenuto.hosting.trials import try_out
from tenuto.memory import planner
from tenuto.memory.pool import PlannedModel
from tenuto.memory.profile import Profile
from tenuto.memory.sizes import trained_context
from tenuto.store.entry import ModelEntry, StoredModel

_KEPT_TOPICS = 8


class TopicEmbedder(Embedder):
    """Embeds the example texts of a set of specialists, and keeps the last few sets."""

    def __init__(self, entry: ModelEntry, threads: int, report: Report) -> None:
        super().__init__(entry, threads, report)
        self.topics = lru_cache(_KEPT_TOPICS)(self._topics)

    def _topics(self, specialists: tuple[Specialist, ...]) -> Topics:
        return Topics(specialists, lambda texts: self.embed(texts).vectors)


def try_partner(
    stored: StoredModel, options: LoadOptions, report: Report
) -> tuple[Profile, Machine]:
    """Partners stay on the CPU. The main model's trial has given the notices."""
    header = read_header(stored.entry.path)
    if kind := kind_of(header):
        raise UnsupportedModelError(
            f"{stored.entry.name} is {kind}, and writes no text. Choose a chat model."
        )
    on_cpu = replace(options, gpu_layers=0, tensor_split=None, rpc=())
    return try_out(header, on_cpu, lambda e: report(e) if isinstance(e, Progress) else None)


def add(host: Host, stored: StoredModel, planned: PlannedModel, report: Report) -> None:
    files, plan = WeightsFiles(planned.header.paths), host.plan
    with ExitStack() as owned:
        if plan.in_turn:
            model = loaded_in_turn(stored, files, planned, plan, owned)
        else:
            weights = load_weights(planned, files, report, plan.forecast.numa.nodes_with_rows)
            shared = owned.enter_context(SharedWeights(weights))
            pool = owned.enter_context(open_pool(weights, planned, plan))
            model = RunningModel(stored, files, planned, pool, weights.vocabulary, shared)
        host.owned.enter_context(owned.pop_all())
    prompts = prompt_cache_for(model, plan.options)
    host.engine.post(partial(host.engine.add, model.model, model.decoding.pace, prompts))
    host.models = host.models | {stored.key: model}


def add_embedder(host: Host, partners: Partners, report: Report) -> None:
    if partners.embedder and not host.embedder:
        embedder = TopicEmbedder(partners.embedder.entry, host.threads, report)
        host.embedder = host.owned.enter_context(embedder)


def invite(host: Host, partners: Partners) -> None:
    """Loads partners that were not named at the start, into the memory that is free now."""
    if host.has(partners):
        return
    with host.lock:
        if host.options.memory_limit:
            raise MemoryLimitError(
                "The memory limit was divided when this model was loaded, and leaves nothing "
                "for others. Name them to tenuto.load, as draft, cascade or specialists."
            )
        for stored in host.missing(partners):
            profile, machine = try_partner(stored, host.options, ignore)
            context = trained_context(profile.header, host.plan.context)
            options, parallel = replace(host.options, context=context), host.engine.limits.parallel
            plan = planner.plan(profile, machine, options, parallel).checked()
            add(host, stored, plan.main, ignore)
        add_embedder(host, partners, ignore)
        host.partners |= partners

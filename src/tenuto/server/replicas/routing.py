"""The rule by which Ray chooses a replica for a call."""

import random

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class Router(RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """The one that the call names, or else a few, of which Ray takes the least busy."""
        wanted = pending_request and pending_request.metadata.session_id
        if pending_request:
            pending_request.routing_context.should_backoff = True
        named = [one for one in candidate_replicas if one.replica_id.unique_id == wanted]
        return [named or random.sample(candidate_replicas, min(3, len(candidate_replicas)))]

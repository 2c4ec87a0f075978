"""The rule by which Ray chooses a replica for a call."""

from collections import Counter, deque
from time import monotonic
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

_UNHEARD_SECONDS = 2  # a burst of calls is placed before Ray has counted any of them


class Router(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._lately = deque[tuple[float, ReplicaID]]()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """The one that the call names, or else the least busy."""
        if not (pending_request and candidate_replicas):
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        wanted = pending_request.metadata.session_id
        named = [one for one in candidate_replicas if one.replica_id.unique_id == wanted]
        return [named or [self._least_busy(candidate_replicas)]]

    def _least_busy(self, replicas: list[RunningReplica]) -> RunningReplica:
        while self._lately and self._lately[0][0] < monotonic() - _UNHEARD_SECONDS:
            self._lately.popleft()
        lately, known = Counter(one for _, one in self._lately), self.replica_queue_len_cache
        best = min(replicas, key=lambda r: (known.get(r.replica_id) or 0) + lately[r.replica_id])
        self._lately.append((monotonic(), best.replica_id))
        return best

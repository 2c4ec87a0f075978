"""What a drafter would gain for a model, from the plan's speeds and an assumed acceptance."""

from dataclasses import dataclass

from tenuto.backend.embedding import pooling
from tenuto.formats.head import has_head
from tenuto.memory.forecast import SHORT_DEPTH
from tenuto.memory.planner import Plan
from tenuto.memory.sizes import active_bytes
from tenuto.store import Store, drafters

# Of guesses, in prose and in maths or code. A head's are from public reports.
_ACCEPTED = {"head": (0.65, 0.85), "family": (0.6, 0.8), "other": (0.4, 0.6)}
_HEAD_STEP = 0.1  # of the model's
_OVERHEAD = 1.2  # a small model reads its weights that much more slowly
_MOST_GUESSES = 12
_LEAST_GAIN = 1.1


@dataclass(frozen=True, slots=True)
class Outlook:
    drafter: str
    is_here: bool
    prose_gain: float
    code_gain: float

    def __str__(self) -> str:
        gains = f"{self.prose_gain:.1f} times as fast on prose, and {self.code_gain:.1f} on maths"
        return f"about {gains} and code, with {self.drafter}"


def outlook(plan: Plan, *, elsewhere: bool = False) -> Outlook | None:
    """None where `auto` would not guess, or gain little. A machine `elsewhere` has no store."""
    header = plan.header
    if plan.refusal or pooling(header) or not plan.main.guesses:
        return None
    here = drafters.usable(plan.main, Store())[: has_head(header) if elsewhere else None]
    choice = here[0] if here else drafters.recommended(header)
    if not choice or (choice.kind == "head" and not plan.main.runs_heads):
        return None
    small = _OVERHEAD * choice.size_bytes / active_bytes(header)
    drafting = _HEAD_STEP if choice.kind == "head" else small
    step = plan.forecast.speed.step_seconds
    steps = [sum(step(n + 1, 1, SHORT_DEPTH).values()) for n in range(_MOST_GUESSES)]

    def gain(chance: float) -> float:
        tokens = ((1 - chance ** (n + 1)) / (1 - chance) for n in range(_MOST_GUESSES))
        costs = (seconds / steps[0] + n * drafting for n, seconds in enumerate(steps))
        return round(max(one / cost for one, cost in zip(tokens, costs, strict=True)), 2)

    found = Outlook(choice.name, choice.path is not None, *map(gain, _ACCEPTED[choice.kind]))
    return found if found.code_gain >= _LEAST_GAIN else None

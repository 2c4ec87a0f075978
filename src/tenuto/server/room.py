"""Which loaded models give up memory for a new one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

_Model = TypeVar("_Model")


class Holding(NamedTuple):
    held_bytes: int
    least_bytes: int  # that it can be shrunk to, and still serve one conversation
    busy: bool  # whoever takes from it has to wait for its answers


class Cut(NamedTuple, Generic[_Model]):
    model: _Model
    kept_bytes: int  # 0: it is unloaded


def next_cut(
    holdings: Mapping[_Model, Holding], budget_bytes: int, fits: Callable[[int], bool]
) -> Cut[_Model] | None:
    """The first of the mildest cuts after which `fits` says so of the bytes that are left.

    `holdings` are in the order in which models should go. Idle ones come before busy ones, and
    among each, pools shrink before any model is unloaded. No cut is made that is not needed.
    """

    def suffice(cuts: Sequence[Cut[_Model]]) -> bool:
        kept = {model: holding.held_bytes for model, holding in holdings.items()} | dict(cuts)
        return fits(budget_bytes - sum(kept.values()))

    every = _mildest_first(holdings)
    count = next((n for n in range(len(every)) if suffice(every[:n])), len(every))
    cuts = every[:count]
    for cut in reversed(cuts.copy()):
        if suffice(others := [other for other in cuts if other != cut]):
            cuts = others
    return Cut(cuts[0].model, dict(cuts)[cuts[0].model]) if cuts else None


def _mildest_first(holdings: Mapping[_Model, Holding]) -> list[Cut[_Model]]:
    cuts = []
    for busy in (False, True):
        alike = {model: holding for model, holding in holdings.items() if holding.busy == busy}
        for share in (0.5, 0.25, 0):  # of what it holds beyond the least
            cuts += [
                Cut(model, least + int(share * (held - least)))
                for model, (held, least, _) in alike.items()
                if held > least
            ]
        cuts += [Cut(model, 0) for model in alike]
    return cuts

"""A drafter or a head that nobody named takes no memory that the model needs."""

from dataclasses import replace

import pytest

from support.machines import GB, laptop
from tenuto.core.options import LoadOptions
from tenuto.memory import planner
from tenuto.memory.profile import estimate
from tenuto.memory.teams import TeamProfile


@pytest.mark.parametrize("context", [None, 32768])
@pytest.mark.parametrize("kind", ["drafter", "head"])
def test_it_comes_only_where_the_context_stays(shape, context, kind):
    header, small, helped = shape("phi-3.5-mini"), shape("iq-mix"), set()
    for limit in range(3, 40, 2):
        options = LoadOptions(context=context, memory_limit=limit * GB)
        main, other = (estimate(one, laptop(), options) for one in (header, small))
        main = replace(main, state=replace(main.state, window=1024, windowed_share=0.8, trims=True))
        team = TeamProfile(drafters=[other], unasked=True) if kind == "drafter" else None
        alone = planner.plan(main, laptop(), options, 4)
        plan = planner.plan(main if team else main.with_head(small), laptop(), options, 4, team)
        assert (plan.refusal, plan.notices) == (alone.refusal, alone.notices)
        assert plan.context >= alone.least_context
        helped.add(bool(plan.partners or plan.main.head))
    assert helped == {False, True}

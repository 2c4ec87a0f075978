"""A load's use of its forecast, through the public API."""

import tenuto
from tenuto.planning import lookout


def test_a_lone_generation_that_crawls_says_so_once(tiny, monkeypatch):
    asked = []

    def shortfall(expectation, tokens_per_second, depth):
        asked.append((tokens_per_second, depth))
        return tenuto.Notice("It crawls.") if len(asked) == 2 else None

    monkeypatch.setattr(lookout, "shortfall", shortfall)
    monkeypatch.setattr(lookout, "PATIENCE_SECONDS", 0)
    with tenuto.load(tiny(), progress=False) as model:
        events = model.complete([1, 9, 9], max_tokens=20, ignore_eos=True).events()
        notices = [event.text for event in events if isinstance(event, tenuto.Notice)]
    assert notices == ["It crawls."]
    assert [depth for _, depth in asked] == [5, 8]
    assert all(speed > 0 for speed, _ in asked)


def test_the_warning_of_a_slow_run_comes_before_the_weights_are_read(tiny, monkeypatch):
    monkeypatch.setattr("tenuto.planning.watch._LEAST_MEASURED_BYTES", 0)
    monkeypatch.setattr("tenuto.planning.watch.SLOW_TOKENS_PER_SECOND", 1e12)
    seen = []
    tenuto.load(tiny(), progress=seen.append).close()
    said = [getattr(event, "text", None) or event.task for event in seen]
    before = said[: said.index("Loading the model")]
    assert before[-1].startswith("This will be slow")

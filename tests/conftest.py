"""Every test gets a private home, so that none can see or damage a real store or server."""

import math
import os
import ssl
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.machines import laptop, write_shape
from support.servers import closed_address
from tenuto.decoding import draft_budget
from tenuto.decoding.drafters.small_model import SmallModel
from tenuto.formats.header import read_header
from tenuto.hosting.performance import this_machine

os.environ["OMP_WAIT_POLICY"] = "passive"  # threads that spin would starve other tests' threads
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # for which the hub's client would call the hub
os.environ["TENUTO_DEVICE"] = "cpu"  # only there are results exact
ssl.create_default_context = cache(ssl.create_default_context)  # slow, and in every HTTP client
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _shared_home(tmp_path_factory):
    """For fixtures that outlive a test, and for memos: a file's trial takes a process, so each is
    run once. A test that wants to see a trial writes a file of its own."""
    folder = tmp_path_factory.mktemp("shared")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENUTO_HOME", str(folder))
        patch.setenv("TENUTO_PROMPT_CACHE", "off")  # or a count could depend on earlier tests
        patch.setattr("tenuto.core.memo.home", lambda: folder)
        patch.setattr(draft_budget, "MAX_GUESSES", 0)  # see `guesses`
        yield


@pytest.fixture(scope="session", autouse=True)
def _untimed():
    """However slow a step is, it causes no notice, and does not shorten the next. However
    quick it is, the prompt cache is quicker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tenuto.hosting.performance.monitor.PATIENCE_SECONDS", math.inf)
        patch.setattr("tenuto.engine.prompts.copies.DISK_BYTES_PER_SECOND", 1e15)
        patch.setattr("tenuto.engine.prompts.copies._TIMED_BYTES", math.inf)
        for name in ("STEP_MS", "SHARED_STEP_MS"):  # only now: forecasts have imported theirs
            patch.setattr(f"tenuto.engine.runner.{name}", 10**9)
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """TENUTO_HOME, inside an empty user folder."""
    user = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("HOME", str(user))
    monkeypatch.setenv("TENUTO_HOME", str(user / "tenuto"))
    monkeypatch.setenv("OLLAMA_MODELS", str(user / ".ollama/models"))
    monkeypatch.setenv("TENUTO_REGISTRY", closed_address())
    monkeypatch.setenv("TENUTO_HOST", closed_address())
    for name in ("OLLAMA_HOST", "TENUTO_API_KEY", "TENUTO_PROMPT_CACHE"):
        monkeypatch.delenv(name, raising=False)
    return user / "tenuto"


@pytest.fixture
def guesses(monkeypatch):
    """How far a step reaches depends on measured times, so elsewhere each yields one token. Here
    every guess pays, and a step takes up to four."""
    monkeypatch.setattr(draft_budget, "MAX_GUESSES", 4)
    monkeypatch.setattr(draft_budget, "_MARGIN", 0)
    monkeypatch.setattr(SmallModel, "_is_worth_reading", lambda *_: True)


@pytest.fixture(scope="session")
def kept_home():
    """Where downloads stay between runs."""
    return Path(os.environ.get("TENUTO_TEST_HOME", Path(__file__).parents[1] / ".cache/models"))


@pytest.fixture(scope="session")
def smollm2(kept_home):
    """The GGUF of SmolLM2-135M-Instruct, pulled once and kept between runs."""
    from tenuto.store import Store

    return Store(kept_home).resolve("smollm2:135m").path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture, kind)` is the path of a small random-weight model."""
    from support.tiny import write_tiny

    folder = tmp_path_factory.mktemp("tiny")

    @cache
    def path(architecture="llama", kind="Q4_0"):
        return write_tiny(folder / f"{architecture}-{kind}.gguf", architecture, kind=kind)

    return path


@pytest.fixture(scope="session")
def shape(tmp_path_factory):
    """`shape(name)` is the header of a large model."""
    folder = tmp_path_factory.mktemp("shapes")
    return cache(lambda name: read_header(write_shape(name, folder / f"{name}.gguf")))


@pytest.fixture
def samples(monkeypatch, tmp_path):
    """Each measurement of the machine takes the next (rates, quiet), or the laptop's."""
    waiting = []

    def measure(*_):
        rates, quiet = waiting.pop(0) if waiting else (laptop().rates, True)
        return this_machine._Sample(rates, this_machine.time.time(), quiet)

    monkeypatch.setattr(this_machine, "_measure", measure)
    monkeypatch.setattr(this_machine, "__version__", str(tmp_path))  # which no memo knows
    return waiting


@pytest.fixture(scope="session")
def sighted(tmp_path_factory):
    """`sighted(family)` is the path of a small model that has its projector beside it."""
    from support.sighted import write_sighted
    from tenuto.store import Store

    @cache
    def path(family="smolvlm"):
        folder = tmp_path_factory.mktemp("sighted")
        write_sighted(folder / family, family)
        entry = Store(folder / "home").pull(folder / family, quant="F16")
        entry.projector.rename(folder / "mmproj-model.gguf")
        return entry.path.rename(folder / "model.gguf")

    return path

import math

import pytest

from tenuto.core.errors import SettingsError
from tenuto.core.options import LoadOptions
from tenuto.core.settings import Settings
from tenuto.core.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"temperature": 10**400},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"max_tokens": True},
        {"max_tokens": -5},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop": 3},
        {"logit_bias": {"cat": 1}},
        {"logit_bias": {1: math.inf}},
        {"top_logprobs": 21},
        {"logprobs": 3},
        {"temprature": 1},
    ],
)
def test_a_bad_setting_is_named(change):
    with pytest.raises(SettingsError, match=next(iter(change))):
        Settings().updated(change)


def test_the_peers_spellings_are_understood():
    changes = {"stop": "x", "seed": -1, "max_tokens": -1, "top_k": -1, "logit_bias": {"7": 2}}
    assert Settings(seed=3, top_p=0.5).updated(changes | {"top_p": None}) == Settings(
        stop=("x",), top_k=0, top_p=0.5, logit_bias={7: 2.0}
    )
    assert Settings(top_logprobs=2).logprobs


@pytest.mark.parametrize(
    "option",
    [{"context": 0}, {"threads": 0}, {"memory_limit": "lots"}, {"kernels": "x"}, {"cache_type": 8}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(SettingsError, match=next(iter(option))):
        LoadOptions(**option)


def test_sizes():
    sizes = ["4GB", "1.5 gib", "512m", "1000", "GB", "-1"]
    assert list(map(parse_bytes, sizes)) == [4 * 10**9, 3 * 2**29, 512 * 10**6, 1000, None, None]
    assert list(map(format_bytes, [12, 999_600, 1.74e9, 25e9])) == [
        "12 B",
        "1.0 MB",
        "1.7 GB",
        "25 GB",
    ]


@pytest.mark.parametrize(("given", "is_on"), [("none", False), ("Off", False), (None, True)])
def test_only_an_unset_prompt_cache_gets_the_default(given, is_on):
    assert bool(LoadOptions(prompt_cache=given).prompt_cache_bytes) == is_on

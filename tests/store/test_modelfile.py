from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenuto.core.errors import SettingsError
from tenuto.core.events import ignore
from tenuto.store import ModelEntry
from tenuto.store.definition import Definition
from tenuto.store.modelfile import Modelfile, parse_modelfile, write_modelfile


def test_every_instruction():
    text = '''# a comment
  from\tsmollm2:135m
Parameter TEMPERATURE .5
PARAMETER stop " END "
PARAMETER stop 1
PARAMETER\xa0use_mmap\xa0False
PARAMETER draft Off
PARAMETER cache_salt 12
REQUIRES 0.14
SYSTEM """
# not a comment
Say "hi".
"""
MESSAGE User Is it "so"?
message assistant "two
lines"
LICENSE MIT
LICENSE """Other"""
TEMPLATE {{ messages }}'''
    definition = Definition(
        system='\n# not a comment\nSay "hi".\n',
        template="{{ messages }}",
        parameters={
            "temperature": 0.5,
            "stop": [" END ", "1"],
            "use_mmap": False,
            "draft": "off",
            "cache_salt": "12",
        },
        messages=[
            {"role": "user", "content": 'Is it "so"?'},
            {"role": "assistant", "content": "two\nlines"},
        ],
        license="MIT\nOther",
    )
    assert parse_modelfile(text) == Modelfile("smollm2:135m", definition)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("", SettingsError, "one FROM"),
        ("FROM\n", SettingsError, "one FROM"),
        ("FROM a\nFROM b", SettingsError, "one FROM"),
        ('FROM a\nSYSTEM "b\nc"\n\nSYSTEN d', SettingsError, "Line 5 .* no instruction 'SYSTEN'"),
        ('FROM a\nSYSTEM """b\nc', SettingsError, "Line 2 .* never closed"),
        ("FROM a\nPARAMETER top_k", SettingsError, "a name and a value"),
        ("FROM a\nMESSAGE", SettingsError, "a name and a value"),
        ("FROM a\nADAPTER ./b\nADAPTER ./c", SettingsError, "only one ADAPTER"),
    ],
)
def test_mistakes(text, error, message):
    with pytest.raises(error, match=message):
        parse_modelfile(text)


TEXT = st.lists(st.sampled_from(['"', '"""', *"\n \t#é\\'“”", "FROM a", '["a"]', "= "]), min_size=1)


@given(TEXT.map("".join), TEXT.map("".join))
def test_what_is_written_gives_the_same_model(first, second):
    entry = ModelEntry(
        "m",
        Path("m.gguf"),
        "m",
        created=True,
        system=first,
        license=second,
        context=99,
        parameters={"stop": [first, second], "max_tokens": 7, "top_p": 0.25},
        messages=({"role": "user", "content": first}, {"role": "assistant", "content": second}),
    )
    modelfile = parse_modelfile(write_modelfile(entry, "m"))
    definition = modelfile.definition.checked(ignore)
    assert (modelfile.base, definition.applied(entry, "m")) == ("m", entry)
    if not any(
        part in first + second for part in ('"""', "FROM", '"#', '" #', '"\t#')
    ):  # then nothing is left to inherit
        assert definition.applied(ModelEntry("m", entry.path, "m"), "m") == entry

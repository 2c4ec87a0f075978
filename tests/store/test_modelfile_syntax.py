"""Quotes and comments as people type them: what was meant, or a message with the line."""

import random
import re

import pytest

from support.ggufs import write_gguf
from tenuto.cli import main
from tenuto.core.errors import SettingsError
from tenuto.store.definition import Definition
from tenuto.store.modelfile import parse_modelfile

LATER = '\nPARAMETER top_k 3\nLICENSE "MIT"\nTEMPLATE """{{ messages }}"""\n'


def read(text):
    notices = []
    return parse_modelfile(text, notices.append), [notice.text for notice in notices]


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ('PARAMETER stop "User:"  # end of turn', ["User:"]),
        ('PARAMETER stop "User:"# end of turn', ["User:"]),
        ('PARAMETER stop "User:"  # not "Human:"', ["User:"]),
        ("PARAMETER stop User:  # it's the end", ["User:"]),
        ("PARAMETER stop 'User:'", ["User:"]),
        ("PARAMETER stop “User:” # end", ["User:"]),
        ("PARAMETER stop \u2018User:\u2019", ["User:"]),
        ("PARAMETER stop ### Instruction:", ["### Instruction:"]),
        ('PARAMETER stop "# " # a heading', ["# "]),
        ('PARAMETER stop "\'"', ["'"]),
        ("PARAMETER stop '\"'", ['"']),
        ('PARAMETER stop ["\\n", "a # b"] # two', ["\n", "a # b"]),
        ("PARAMETER stop [INST]", ["[INST]"]),
        ('SYSTEM """a""" # v2', "a"),
        ('SYSTEM """a\n# b\n""" # v2', "a\n# b\n"),
        ("SYSTEM '''a\nb'''", "a\nb"),
        ("SYSTEM “””a\nb”””", "a\nb"),
        ("SYSTEM „a\nb“", "a\nb"),
        ("SYSTEM 'You're a pirate.' # v2", "You're a pirate."),
        ('SYSTEM "Say "hi" first." # v2', 'Say "hi" first.'),
        ('SYSTEM "Say “hi”"', "Say “hi”"),
        ('SYSTEM "“Hi” is fine"', "“Hi” is fine"),
        ('SYSTEM "Be "#1" here"', 'Be "#1" here'),
        ('SYSTEM "Be "Bob",\nFrom now on."', 'Be "Bob",\nFrom now on.'),
        ("SYSTEM You are our #1 in C#", "You are our #1 in C#"),
        ('MESSAGE user "Ahoy" means what?', '"Ahoy" means what?'),
        ('MESSAGE user "Ahoy" or "Hello"', '"Ahoy" or "Hello"'),
        ("MESSAGE user: 'Tis so", "'Tis so"),
    ],
)
def test_what_was_meant(line, meant):
    modelfile = parse_modelfile(f"FROM 'a' # small\n{line}{LATER}")
    name = line.split()[0]
    assert modelfile.base == "a"
    assert modelfile.definition == Definition(
        system=meant if name == "SYSTEM" else None,
        template="{{ messages }}",
        parameters={"top_k": 3} | ({"stop": meant} if name == "PARAMETER" else {}),
        messages=[{"role": "user", "content": meant}] if name == "MESSAGE" else None,
        license="MIT",
    )


@pytest.mark.parametrize("comment", [" # low", "\t#low", " #0.7 before", "# low"])
def test_a_comment_after_a_number(comment):
    modelfile = parse_modelfile(f"FROM a # small\nPARAMETER temperature 0.5{comment}")
    assert (modelfile.base, modelfile.definition.parameters) == ("a", {"temperature": 0.5})


@pytest.mark.parametrize(
    "line",
    [
        'PARAMETER stop "User:',
        'PARAMETER stop "User:”',
        "PARAMETER stop 'User:",
        'PARAMETER stop "a" "b"',
        'PARAMETER stop "a", "b"',
        'PARAMETER stop "a" // end',
        'PARAMETER stop = "a"',
        "PARAMETER temperature 0,5",
        "PARAMETER temprature 1",
        'SYSTEM "Be brief.',
        'SYSTEM """Be brief.',
        'SYSTEM """a""" v2',
        'SYSTEM """a""',
        "MESSAGE user",
        "FROM b",
    ],
)
def test_a_mistake_has_its_line(line):
    with pytest.raises(SettingsError, match="Line 2 of"):
        parse_modelfile(f"FROM a\n{line}{LATER}")


@pytest.mark.parametrize(
    ("lines", "doubt"),
    [
        ("SYSTEM Be brief. # v2", "the # is part"),
        ('SYSTEM "Be brief." // v2', "quotes do not enclose"),
        ("SYSTEM a\nSYSTEM b", "line 3 sets SYSTEM again"),
        ("PARAMETER num_predict 1\nPARAMETER max_tokens 2", "line 3 sets max_tokens again"),
        ('SYSTEM """a\nPARAMETER top_k 3\n"""', "instruction (line 3)"),
        ('PARAMETER stop "\\n"', "plain character"),
        ("MESSAGE Hello there", "'hello' is taken as the role"),
        ("PARSER qwen3", "left out"),
    ],
)
def test_a_doubt_has_its_line(lines, doubt):
    [notice] = read(f"FROM a\n{lines}")[1]
    assert notice.startswith("Line 2 of") and doubt in notice


HEADS = ["SYSTEM", "LICENSE", "TEMPLATE", "MESSAGE user", "PARAMETER stop", "PARAMETER cache_salt"]
QUOTES = ["", "", '"', '"', '"""', '"""', "'", "'''", "“", "”", '""', "“””"]
ENDINGS = ["", "", "", " # note", ' # a "note"', "#", " more", ' "', " ", "\nmore", '\nmore"']


def test_no_line_vanishes_without_a_message():
    """Each line has a word of its own, which must be in a value that has no other line's."""
    chance, whole = random.Random(0), 0
    for _ in range(4000):
        text, words = "FROM a", {}
        for _ in range(chance.randint(1, 4)):
            line, head = text.count("\n") + 2, chance.choice(HEADS)
            opening = chance.choice(QUOTES)
            closing = opening if chance.random() < 0.7 else chance.choice(QUOTES)
            words[line] = f"word{line}_"
            text += f"\n{chance.choice([head, head.lower(), f' {head}'])} "
            text += opening + words[line] + closing + chance.choice(ENDINGS)
        try:
            modelfile, notices = read(text)
        except SettingsError as error:
            assert re.match(r"Line \d+ of", str(error)), text
            continue
        found = modelfile.definition
        values = [found.system, found.template, found.parameters.get("cache_salt")]
        values += found.parameters.get("stop", []) + [m["content"] for m in found.messages or ()]
        values += re.split(r"\n(?=\W*word)", found.license or "")
        firsts = {word for value in values for word in re.findall(r"word\d+_", value or "")[:1]}
        named = {int(number) for number in re.findall(r"\d+", " ".join(notices))}
        assert {line for line in words if words[line] not in firsts} <= named, text
        whole += len(words) > 1
    assert whole > 300


def test_create_tells_of_doubts_and_show_writes_the_same_model(store, tmp_path, capsys):
    def command(*words):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, words)))
        assert ended.value.code == 0
        return capsys.readouterr()

    store.pull(write_gguf(tmp_path / "base.gguf")[0])
    path = tmp_path / "Modelfile"
    path.write_text(
        'FROM base\nSYSTEM \x1b[1m # v2\nPARAMETER stop """\'a\' # b"""\nMESSAGE user "A" is?\n'
    )
    assert "Line 2 of the Modelfile" in command("create", "one", "-f", path).err
    path.write_text(command("show", "one", "--modelfile").out.replace("FROM one", "FROM base"))
    assert command("create", "two", "-f", path).err == ""
    one, two = store.find("one"), store.find("two")
    assert (one.system, one.parameters) == ("\x1b[1m # v2", {"stop": ["'a' # b"]})
    assert vars(two) | {"name": "one"} == vars(one)

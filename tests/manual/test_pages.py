"""What the manual names exists: pages, anchors, files, commands, flags and formats."""

import re
import runpy
from importlib import import_module
from urllib.parse import urlsplit

import pytest
from typer.main import get_command

from support.manual import MANUAL, PAGES, REPOSITORY, anchors, commands, links, quoted, samples
from tenuto.cli import make_app

DOCS = REPOSITORY / "docs"
COMMANDS = get_command(make_app()).commands
FORMATS = {
    "Model record": "store.records",
    "Saved generation": "engine.saving.file",
    "Paused request": "server.requests.paused",
    "Saved chat": "cli.transcript",
    "Cached prompt": "engine.prompts.folder",
    "Team file": "store.team_file",
    "Machine file": "hardware.machine_file",
}


def each(pages):
    return pytest.mark.parametrize(
        "page", pages, ids=lambda p: p.relative_to(REPOSITORY).as_posix()
    )


def read(path):
    return path.read_text(encoding="utf-8")


def leads_somewhere(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


def flags_of(command):
    return {"--help"} | {flag for one in command.params for flag in one.opts + one.secondary_opts}


def test_the_command_reference_is_up_to_date():
    written = runpy.run_path(str(DOCS / "commands.py"))["page"]()
    assert read(DOCS / "commands.md") == written, "Write it again: python docs/commands.py"


@each(PAGES)
def test_links_lead_somewhere(page):
    relative = [link for link in links(page) if not urlsplit(link).scheme]
    assert [link for link in relative if not leads_somewhere(link, page)] == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links(REPOSITORY / "README.md")}
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} <= listed


def test_the_code_points_only_at_pages_that_exist():
    sources = [path for top in ("src", "benchmarks") for path in (REPOSITORY / top).rglob("*.py")]
    named = {link for path in sources for link in re.findall(r"docs/[\w-]+\.md[#\w-]*", read(path))}
    assert named and {link for link in named if not leads_somewhere(link, MANUAL[0])} == set()


@each(PAGES)
def test_commands_and_paths_in_the_text_exist(page):
    for text in quoted(page):
        if named := re.match(r"tenuto ([a-z]+)", text):
            assert set(re.findall(r"--[a-z-]+", text)) <= flags_of(COMMANDS[named[1]]), text
        for path in re.findall(r"\b(?:benchmarks|docs|examples|src|tests)/[\w/.-]+", text):
            assert (REPOSITORY / path).exists(), text


@each(MANUAL)
def test_samples_that_cannot_run_are_still_well_formed(page):
    for sample in filter(lambda sample: sample.excuse, samples(page)):
        if sample.language == "python":
            compile(sample.text, sample.place, "exec")
            continue
        for words, _ in commands(sample):
            match words:
                case ["tenuto", name, *arguments]:
                    COMMANDS[name].make_context(name, arguments)
                case ["python", script, *_]:
                    assert (REPOSITORY / script).is_file(), sample.place


def test_every_stored_format_is_listed_with_its_version():
    rows = re.findall(r"(?m)^\| ([A-Z][a-z ]+) \| [^|]+ \| (\d+) \|", read(DOCS / "files.md"))
    modules = {name: import_module(f"tenuto.{module}") for name, module in FORMATS.items()}
    assert dict(rows) == {name: str(module.VERSION) for name, module in modules.items()}

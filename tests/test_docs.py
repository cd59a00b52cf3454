"""The manual's links lead somewhere, and it leaves out no command or setting."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest
import typer

from fedaim.cli.main import app
from fedaim.settings import schema
from fedaim.settings.file import load_agreement, parse_overrides

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_every_command_is_listed():
    listed = prose(ROOT / "docs/commands.md")
    assert [name for name in typer.main.get_command(app).commands if not re.search(f"`(fedaim )?{name}", listed)] == []


def test_every_setting_is_listed():
    tables = [table for name, table in vars(schema).items() if name.endswith("Settings")]
    keys, listed = (
        {key for table in tables for key in table.model_fields} - {"phrases"},
        prose(ROOT / "docs/settings.md"),
    )
    assert keys and [key for key in keys if not re.search(f"[`.]{key}`", listed)] == []


@pytest.mark.parametrize(
    "line", re.findall(r"fedaim ((?:run|compare) [^`\n]+)", (ROOT / "docs/results.md").read_text())
)
def test_every_command_behind_a_result_has_its_file_flags_and_settings(line):
    name, file, *rest = shlex.split(line)
    flags = {flag for parameter in typer.main.get_command(app).commands[name].params for flag in parameter.opts}
    assert {"--out"} <= {word for word in rest if word.startswith("--")} <= flags
    overrides = parse_overrides([value for flag, value in pairwise(rest) if flag == "--set"])
    assert load_agreement(ROOT / file, overrides).clients

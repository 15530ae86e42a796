"""The pages of --help."""

import re

import click
import pytest
from click.testing import CliRunner

from gputui.cli.commands.root import gputui
from gputui.cli.help import COMMANDS, MOST_WITHOUT_GROUPS, GroupedCommand
from support.commands import ROOT

PAGES = {"": gputui, **gputui.commands}


def page(name):
    result = CliRunner().invoke(gputui, [*name.split(), "--help"], terminal_width=78)
    assert result.exit_code == 0
    return result.output


def test_every_command_is_in_one_group():
    files = {path.stem for path in (ROOT / "gputui/cli/commands").glob("*.py")} - {"__init__", "root"}
    listed = [name for group in COMMANDS.values() for name in group]
    assert sorted(listed) == sorted(files) == sorted(gputui.commands)


def test_each_command_takes_one_whole_line_under_its_heading():
    sections = {block.partition(":\n")[0]: block.splitlines()[1:] for block in page("").split("\n\n")}
    for heading, group in COMMANDS.items():
        assert [tuple(line.split(maxsplit=1)) for line in sections[heading]] == list(group.items())


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_short_and_names_every_flag(name):
    text = page(name)
    flags = {
        flag for option in PAGES[name].params if isinstance(option, click.Option) for flag in option.opts
    }
    assert flags <= set(re.findall(r"--?[\w-]+", text))
    assert max(map(len, text.splitlines())) < 80
    assert len(text.splitlines()) <= (32 if name else 60)
    assert len(PAGES[name].params) <= MOST_WITHOUT_GROUPS or isinstance(PAGES[name], GroupedCommand)


def test_the_flags_for_several_nodes_take_four_lines():
    (section,) = [block for block in page("").split("\n\n") if block.startswith("Several nodes:")]
    assert len(re.findall(r"--[\w-]+", section)) == 9
    assert len(section.splitlines()[1:]) == 4


def test_the_help_of_profile_names_every_kind():
    (option,) = [option for option in gputui.params if option.name == "profile"]
    assert set(option.type.choices) <= set(re.findall(r"\w+", option.help))

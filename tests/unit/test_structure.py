"""Rules about the source that ruff, mypy and import-linter cannot state."""

import re
from collections import Counter
from typing import get_args

from gputui.analysis.checks import CHECKLISTS
from gputui.analysis.headline import PASS_SENTENCES
from gputui.cli.commands.export import export
from gputui.config.kinds import TRAITS, Kind
from gputui.protocol import variables
from gputui.report.export.formats import FORMATS
from gputui.report.panels.pages import MAIN_PANELS
from support.commands import ROOT

SOURCES = {str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "gputui").rglob("*.py")}


def files_with(pattern):
    return sorted(name for name, text in SOURCES.items() if re.search(pattern, text))


def test_every_kind_of_run_has_a_row_in_each_table():
    for table in (TRAITS, CHECKLISTS, PASS_SENTENCES, MAIN_PANELS):
        assert set(table) == set(get_args(Kind))


def test_no_code_asks_which_kind_of_run_it_has():
    assert files_with(r"(config|schema)\.kind (==|!=|in |not in )") == []


def test_each_variable_is_spelt_in_one_place():
    places = ["gputui/__init__.py", "gputui/probe/startup/sitecustomize.py", "gputui/protocol/variables.py"]
    assert files_with(r'"GPUTUI_[A-Z]+"') == places
    assert re.findall(r'"(GPUTUI_[A-Z]+)"', SOURCES[places[1]]) == [variables.TRIAL]


def test_no_two_classes_share_a_name():
    names = Counter(name for text in SOURCES.values() for name in re.findall(r"(?m)^class ([A-Z]\w*)", text))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_export_command_offers_every_format():
    (option,) = [option for option in export.params if option.name == "kind"]
    assert list(option.type.choices) == list(FORMATS)

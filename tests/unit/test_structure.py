"""Rules about the source that ruff, mypy and import-linter cannot state."""

import ast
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
    assert re.findall(r'"(GPUTUI_[A-Z]+)"', SOURCES[places[0]]) == [variables.WATCH]


def test_no_two_classes_share_a_name():
    names = Counter(name for text in SOURCES.values() for name in re.findall(r"(?m)^class ([A-Z]\w*)", text))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_export_command_offers_every_format():
    (option,) = [option for option in export.params if option.name == "kind"]
    assert list(option.type.choices) == list(FORMATS)


NOT_TORCHS = {
    *(
        "_asdict",
        "_replace",
        "_fields",
        "_GLOBAL",
        "_value_",
        "_exit",
        "_getframe",
        "_current_frames",
    ),  # Python's
    *("_writer", "_NormalAccessor", "_TemporaryFileCloser"),
    "_attn_implementation",  # transformers'
    *("_out", "_workload"),  # parts of gputui's own names
}
OTHER_LIBRARIES = ("integrations/deepspeed.py", "integrations/lightning.py", "integrations/trainer.py")
OTHER_LIBRARIES += ("guard/trackers.py",)


def private_names(source):
    """The attributes, imports and strings with a private name that the file has not defined itself."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if getattr(node.value, "id", None) in ("self", "cls")}
    paths = [node.attr for node in attributes]
    paths += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
    words = {word for path in paths if re.fullmatch(r"[\w.]+", path) for word in path.split(".")}
    return {word for word in words - own - NOT_TORCHS if re.match(r"_(?!gputui)[a-zA-Z]", word)}


def test_torchs_private_names_stand_only_in_torch_private():
    packages = tuple(
        f"gputui/{name}/" for name in ("probe", "speedups", "torch_tools", "worker", "workloads")
    )
    files = [name for name in SOURCES if name.startswith(packages) and not name.endswith(OTHER_LIBRARIES)]
    assert {name: found for name in files if (found := private_names(SOURCES[name]))} == {}
    assert {"_C", "_engine_run_backward", "_subclasses"} <= private_names(
        SOURCES["gputui/torch_private/core.py"]
    )

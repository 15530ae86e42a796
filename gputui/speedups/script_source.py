"""Where in a script lines can be added, and what it calls its objects there."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torch.nn import Module

from gputui.protocol.frames import is_users
from gputui.torch_private.core import child_slots, is_built

_DEEPEST = 3
_LOOPS = (ast.For, ast.While)
_CHANGES = (ast.Assign, ast.AugAssign, ast.Expr)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Statement(NamedTuple):
    first_line: int
    last_line: int
    assigned: set[str]
    """The variables that it sets."""

    def holds(self, line: int) -> bool:
        return self.first_line <= line <= self.last_line


def users_frames() -> list[FrameType]:
    """The frames of the user's own code on the calling thread, from the outermost in."""
    # Not from this frame, which would then hold itself, and so keep its callers' objects alive.
    inside_out = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return [frame for frame in reversed(inside_out) if is_users(frame.f_code.co_filename)]


def names_in(frame: FrameType, targets: Iterable[Any]) -> dict[int, str]:
    """The shortest expression for each target that has one there, by its id."""
    wanted, found, seen = {id(target) for target in targets}, {}, set()
    variables = {**frame.f_globals, **frame.f_locals}
    level = [(name, value) for name, value in variables.items() if not name.startswith("_")]
    for depth in range(_DEEPEST + 1):
        inner: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) not in seen:
                seen.add(id(value))
                if id(value) in wanted:
                    found[id(value)] = name
                inner += _members(name, value) if depth < _DEEPEST else []
        if len(found) == len(wanted):
            break
        level = inner
    return found


def free_name(frame: FrameType, wish: str) -> str:
    """A name that added lines can set there, with no harm to the script's own variables."""
    while wish in frame.f_globals or wish in frame.f_locals:
        wish += "_"
    return wish


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), (type, ModuleType)):
        return
    if type(value) is dict and len(value) < 20:
        yield from ((f"{name}[{key!r}]", member) for key, member in value.items() if isinstance(key, str))
    if type(value) in (list, tuple) and len(value) < 20:
        yield from ((f"{name}[{index}]", member) for index, member in enumerate(value))
    try:
        members = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return
    yield from ((f"{name}.{key}", member) for key, member in members.items() if not str(key).startswith("_"))
    if issubclass(type(value), Module) and is_built(value):
        for key, child in child_slots(value).items():
            yield (f"{name}.{key}" if key.isidentifier() else f"{name}.get_submodule({key!r})"), child


def statement_to_precede(frame: FrameType, variables: set[str]) -> Statement:
    """The outermost loop around the frame's line that sets none of the variables, or else the line's own."""
    line = frame.f_lineno
    around = [node for node in _statements(frame.f_code.co_filename) if _holds(node, line)]
    scopes = [index for index, node in enumerate(around) if isinstance(node, _SCOPES)]
    around = around[scopes[-1] + 1 :] if scopes else around
    candidates = [_statement(node) for node in around if isinstance(node, _LOOPS) or node is around[-1]]
    fitting = [statement for statement in candidates if not statement.assigned & variables]
    return (fitting or candidates[-1:] or [Statement(line, line, set())])[0]


def unused_iterator(frame: FrameType, loader: str, line: int, before: Statement) -> str | None:
    """The variable that a line sets to `iter(loader)`, if nothing uses it until the later statement."""
    lines = linecache.getlines(frame.f_code.co_filename)[line - 1 : before.first_line - 1]
    assignment = rf"(\w+) *= *iter\({re.escape(loader)}\) *(#.*)?"
    found = re.fullmatch(assignment, lines[0].strip()) if lines else None
    return found[1] if found and not re.search(rf"\b{found[1]}\b", "".join(lines[1:])) else None


def line_that_changes(frame: FrameType, statement: Statement, names: Iterable[str]) -> int | None:
    """The first in a statement that sets something inside one of the objects, or just calls its method."""
    starts = tuple(name + mark for name in names for mark in ".[")
    for node in _statements(frame.f_code.co_filename):
        if (
            isinstance(node, _CHANGES)
            and statement.holds(node.lineno)
            and ast.unparse(node).startswith(starts)
        ):
            return node.lineno
    return None


@functools.cache
def _statements(file: str) -> list[ast.stmt]:
    """All in a file, each before those inside it."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _statement(node: ast.stmt) -> Statement:
    names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return Statement(node.lineno, node.end_lineno or node.lineno, assigned)

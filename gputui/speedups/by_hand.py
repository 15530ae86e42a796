"""What was applied, as one block of code in the script's own names, with the line to put it above."""

from __future__ import annotations

import linecache
import os
import re
import weakref
from collections.abc import Iterable
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from gputui.protocol.frames import Frame
from gputui.speedups.forward_wrapper import ForwardWrapper, ModelLines
from gputui.speedups.script_source import (
    Statement,
    free_name,
    line_that_changes,
    names_in,
    statement_to_precede,
    unused_iterator,
    users_frames,
)

_TRAINER = "transformers.trainer"
_TRAINERS_NAMES = re.compile(r"\b(num_workers|prefetch_factor|persistent_workers|pin_memory)=(\w+)")


class _Object(NamedTuple):
    """A loader or an optimizer, and the speed-up's module."""

    target: weakref.ref[Any]
    module: ModuleType
    lines: list[str]
    """An optimizer's. A loader's depend on what has happened to it since."""


class _Model(NamedTuple):
    target: weakref.ref[Any]
    wrapper: weakref.ref[ForwardWrapper]
    parts: list[ModelLines]

    @property
    def body(self) -> tuple[str, ...]:
        wrapper = self.wrapper()
        setup = [line for part in self.parts for line in part.setup]
        before = [line for part in self.parts for line in part.before]
        after = [line for part in self.parts for line in part.after]
        return tuple(wrapper.by_hand(setup, before, after) if wrapper else ())


class Recipe:
    def __init__(self) -> None:
        self._once: list[str] = []
        self._objects: list[_Object] = []
        self._models: list[_Model] = []
        self._kinds_left_alone: set[type] = set()
        self._made_at: weakref.WeakKeyDictionary[Any, dict[CodeType, int]] = weakref.WeakKeyDictionary()
        """For each loader and optimizer, where each of the user's functions was when it was made."""
        self._begun_at: weakref.WeakKeyDictionary[Any, dict[CodeType, int]] = weakref.WeakKeyDictionary()
        """For each loader, the same for the pass that gave the first step its batch."""

    def note_making(self, target: object) -> None:
        self._made_at[target] = _users_lines()

    def note_first_pass(self, loader: DataLoader[Any]) -> None:
        self._begun_at[loader] = _users_lines()

    def note_leaving_alone(self, optimizer: torch.optim.Optimizer) -> None:
        """Lines that find an optimizer by its class would then also reach this entry."""
        self._kinds_left_alone.add(type(optimizer))

    def add_switch(self, lines: list[str]) -> None:
        self._once += lines

    def add_object(self, target: object, module: ModuleType, lines: Iterable[str] = ()) -> None:
        self._objects = _alive(self._objects)
        self._objects.append(_Object(weakref.ref(target), module, list(lines)))

    def add_model(self, wrapper: ForwardWrapper, parts: list[ModelLines]) -> None:
        self._once += [line for part in parts for line in part.once]
        self._models = [model for model in _alive(self._models) if model.target() is not wrapper.model]
        self._models.append(_Model(weakref.ref(wrapper.model), weakref.ref(wrapper), parts))

    def code(self) -> str:
        """Call it from inside the training loop."""
        models, objects = _alive(self._models), _alive(self._objects)
        frames = users_frames()
        if not (frames and (self._once or models or objects)):
            return ""
        targets = [entry.target() for entry in (*models, *objects)]
        leading = targets[: len(models)] or targets
        frame = max(frames, key=lambda candidate: len(names_in(candidate, leading)))
        names = names_in(frame, targets)
        statement = statement_to_precede(frame, {_variable(names.get(id(target), "")) for target in leading})
        once = sorted(dict.fromkeys(self._once), key=lambda line: not line.startswith("from "))
        needs_torch = (once or models) and {**frame.f_globals, **frame.f_locals}.get("torch") is not torch
        lines = ["import torch", *once] if needs_torch else once
        blocks = (tuple(self._object_lines(entry, frame, statement, names)) for entry in objects)
        lines += [line for block in dict.fromkeys(blocks) for line in block]
        lines += _model_lines(models, frame, names)
        has_code = any(line and not line.startswith("#") for line in lines)
        return "\n".join([_heading(frame, statement), *lines] if has_code else lines)

    def _object_lines(
        self, entry: _Object, frame: FrameType, statement: Statement, names: dict[int, str]
    ) -> list[str]:
        target: Any = entry.target()
        name, made_at = names.get(id(target), ""), self._made_at.get(target, {})
        if statement.holds(made_at.get(frame.f_code, 0)) or _variable(name) in statement.assigned:
            name = ""  # It is made later.
        where = "".join([f" at {Frame(code.co_filename, line)}," for code, line in made_at.items()][-1:])
        comment = f"# Where the {type(target).__name__} is made,{where}"
        if isinstance(target, torch.optim.Optimizer):
            if name:
                return _filled_in(entry.lines, frame, name)
            if type(target) in self._kinds_left_alone:
                return [f"{comment} {entry.module.IN_WORDS}"]
            return _filled_in(entry.module.with_no_name(target), frame, name)
        changed_at = _line_that_changes_its_dataset(target, frame, statement, names)
        arguments, notes = entry.module.arguments(target, changed_at), entry.module.notes(target, changed_at)
        restart = self._lines_to_restart(target, name, frame, statement) if name else None
        if restart is not None:
            return [*notes, f"vars({name}).update({arguments})", *restart]
        if trainer := _trainer_in(frame):
            settings = _TRAINERS_NAMES.findall(arguments)
            return [*notes, *(f"{trainer}.args.dataloader_{key} = {value}" for key, value in settings)]
        return [f"{comment} give it {arguments}", *notes]

    def _lines_to_restart(
        self, loader: DataLoader[Any], name: str, frame: FrameType, statement: Statement
    ) -> list[str] | None:
        """New settings do not reach a pass that began above the statement. None if no line can redo it."""
        begun_at = self._begun_at.get(loader)
        if not begun_at or statement.holds(begun_at.get(frame.f_code, 0)):
            return []
        code, line = list(begun_at.items())[-1]
        variable = unused_iterator(frame, name, line, statement) if code is frame.f_code else None
        return [f"{variable} = iter({name})"] if variable else None


def _filled_in(lines: list[str], frame: FrameType, name: str) -> list[str]:
    """Puts the object's name for {name}, and a free one for each other word in braces."""

    def filling(blank: re.Match[str]) -> str:
        return name if blank[1] == "name" else free_name(frame, blank[1])

    return [re.sub(r"\{(\w+)\}", filling, line) for line in lines]


def _users_lines() -> dict[CodeType, int]:
    """Where each of the user's functions is now, from the outermost in."""
    return {frame.f_code: frame.f_lineno for frame in users_frames()}


def _line_that_changes_its_dataset(
    loader: DataLoader[Any], frame: FrameType, statement: Statement, names: dict[int, str]
) -> int | None:
    """It may do so later than any trial has run, as when augmentation ends for the last epochs."""
    dataset = loader.dataset
    dataset_names = list(names_in(frame, [dataset, getattr(dataset, "dataset", dataset)]).values())
    if id(loader) in names:
        dataset_names.append(f"{names[id(loader)]}.dataset")
    return line_that_changes(frame, statement, dataset_names)


def _alive(entries: Iterable[Any]) -> list[Any]:
    return [entry for entry in entries if entry.target() is not None]


def _variable(expression: str) -> str:
    return re.split(r"\W", expression)[0]


def _heading(frame: FrameType, statement: Statement) -> str:
    file, line = frame.f_code.co_filename, statement.first_line
    text = linecache.getline(file, line).strip()
    shown = text if len(text) <= 60 else text[:57] + "..."
    return f"# In {os.path.basename(file)}, above line {line}: {shown}"


def _trainer_in(frame: FrameType) -> str | None:
    """The script's name for Hugging Face's Trainer, which makes its loaders itself."""
    for name, value in {**frame.f_globals, **frame.f_locals}.items():
        if any(kind.__module__ == _TRAINER for kind in type(value).__mro__):
            return name
    return None


def _model_lines(models: list[_Model], frame: FrameType, names: dict[int, str]) -> list[str]:
    """A function for each different way, and a call of it for each model."""
    lines = []
    for number, body in enumerate(dict.fromkeys(model.body for model in models), 1):
        function = free_name(frame, f"speed_up_{number}" if number > 1 else "speed_up")
        lines += ["", f"def {function}(model):", *(f"    {line}".rstrip() for line in body), ""]
        for target in (model.target() for model in models if model.body == body):
            unnamed = f"# Call {function} on the {type(target).__name__}, once it is made"
            lines.append(f"{function}({names[id(target)]})" if id(target) in names else unnamed)
    return lines

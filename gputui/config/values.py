"""A setting's value: where the user wrote it, parsing it into its declared type, and formatting it back."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from gputui.errors import UsageError, suggest

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = {"null", "none", "off", "~"}
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")


@dataclass(frozen=True)
class Located:
    """A value from a preset or a flag, still as text, with the place where the user wrote it."""

    value: "str | list[Located] | dict[str, Located]"
    where: str
    """The place to name in an error: a file and line, or the flag that set it."""

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.where}: {message}")

    def text(self, key: str) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"{key} takes a single value.")
        return self.value

    def mapping(self, key: str) -> "dict[str, Located]":
        if self.value == "":
            return {}
        if not isinstance(self.value, dict):
            raise self.error(f"{key} must hold 'key: value' lines.")
        return self.value


@dataclass(frozen=True)
class Field:
    name: str
    kind: inspect.Type
    default: Any
    help: str

    @classmethod
    def of(cls, name: str, kind: inspect.Type, default: Any = None) -> "Field":
        if isinstance(kind, inspect.Metadata):
            return cls(name, kind.type, default, (kind.extra_json_schema or {}).get("description", ""))
        return cls(name, kind, default, "")

    @property
    def choices(self) -> list[str]:
        return (
            [str(value) for value in self.kind.values] if isinstance(self.kind, inspect.LiteralType) else []
        )

    @property
    def hint(self) -> str:
        return f"{', '.join(self.choices)}; {self.help}" if self.choices else self.help

    def parse(self, node: Located) -> Any:
        """The typed value. Raises a UsageError that names the place and the field."""

        def refuse(why: str) -> UsageError:
            return node.error(f"{self.name} {why}")

        text, kind = node.text(self.name).strip(), self.kind
        if isinstance(kind, inspect.UnionType):
            # An optional number is a count of ranks, or a limit, and no limit is negative.
            whole = isinstance(kind.types[0], inspect.IntType)
            bounds = inspect.IntType(ge=1) if whole else inspect.FloatType(ge=0)
            return None if text.lower() in _NOTHING else _number(text, bounds, refuse)
        if isinstance(kind, inspect.AnyType):
            return _guess(text)
        if isinstance(kind, inspect.IntType | inspect.FloatType):
            return _number(text, kind, refuse)
        if isinstance(kind, inspect.BoolType):
            if text.lower() not in _BOOLEANS:
                raise refuse(f"must be true or false, not '{text}'.")
            return _BOOLEANS[text.lower()]
        if self.choices:
            if text.lower() not in self.choices:
                raise refuse(f"cannot be '{text}'. {suggest(text, self.choices)}")
            return text.lower()
        if not text:
            raise refuse("is empty.")
        return text


@cache
def fields_of(struct: type[msgspec.Struct]) -> dict[str, Field]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    fields = [Field.of(field.name, field.type, field.default) for field in info.fields]
    # A workload's own parameters matter more than the inherited ones, so they come first.
    own = set(struct.__annotations__)
    inherited = sorted(
        (field for field in fields if field.name not in own),
        key=lambda field: field.name.endswith(("seed", "autotune", "_s", "slowdown_pct", "growth_pct")),
    )
    return {field.name: field for field in fields if field.name in own} | {
        field.name: field for field in inherited
    }


def format_value(value: object) -> str:
    """A value as one would type it."""
    if value is None:
        return "off"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        if 0 < abs(value) < 0.01:
            return f"{Decimal(repr(value)):e}"
        return repr(value).removesuffix(".0")
    return str(value)


def _guess(text: str) -> str | float | None:
    """Reads a number, a boolean or null where it can, for a parameter that has no declared type."""
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return int(text) if text.lstrip("+-").replace("_", "").isdigit() else float(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def _number(
    text: str, kind: inspect.IntType | inspect.FloatType, refuse: Callable[[str], UsageError]
) -> float:
    whole = isinstance(kind, inspect.IntType)
    value = float(text) if _NUMBER.fullmatch(text) else math.nan
    if not math.isfinite(value) or (whole and not value.is_integer()):
        hint = " Use a point for decimals, and no thousands separator." if "," in text else ""
        raise refuse(f"must be {'a whole' if whole else 'a'} number, not '{text}'.{hint}")
    if kind.ge is not None and value < kind.ge:
        raise refuse(f"must be at least {kind.ge:g}, not {text}.")
    if kind.gt is not None and value <= kind.gt:
        raise refuse(f"must be above {kind.gt:g}, not {text}.")
    if kind.le is not None and value > kind.le:
        raise refuse(f"must be at most {kind.le:,}, not {text}.")
    return int(value) if whole else value

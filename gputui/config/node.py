"""A value as the user wrote it, which knows where."""

from dataclasses import dataclass

from gputui.errors import UsageError


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    where: str
    """For messages: a file and line, or the flag that set it."""

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.where}: {message}")

    def text(self, key: str) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"{key} takes a single value.")
        return self.value

    def mapping(self, key: str) -> "dict[str, Node]":
        if self.value == "":
            return {}
        if not isinstance(self.value, dict):
            raise self.error(f"{key} must hold 'key: value' lines.")
        return self.value

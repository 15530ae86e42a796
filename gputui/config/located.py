"""A value from a preset or a flag, with the place where the user wrote it."""

from dataclasses import dataclass

from gputui.errors import UsageError


@dataclass(frozen=True)
class Located:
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

"""The base class of every set of declared names."""

from enum import Enum
from typing import TypeVar

Member = TypeVar("Member", bound="Name")


class Name(str, Enum):
    """A member is the very string that is sent and stored, so it serves as a JSON key and prints as one."""

    def __new__(cls: type[Member], name: str, *traits: object) -> Member:
        """A member may be declared with traits after its name. Its class's `__init__` takes those."""
        member = str.__new__(cls, name)
        member._value_ = name
        return member

    @classmethod
    def named(cls: type[Member], name: str) -> Member:
        """The member that is stored under this name. Raises ValueError if there is none."""
        return cls(name)

    def __str__(self) -> str:
        return str(self._value_)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

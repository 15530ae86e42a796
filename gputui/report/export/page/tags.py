"""Building HTML as a tree. No markup is ever put together from strings, so all text is escaped."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from gputui.plaintext import plain

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: str) -> Element:
    """An element. `name` may end with classes, as in "div.card", and an attribute's _ stands for a -."""
    name, *classes = name.split(".")
    element = Element(name, {key.replace("_", "-"): plain(value) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + plain(child)
        elif child:
            element.text = (element.text or "") + plain(child)
    return element


def prose(name: str, message: str) -> Element:
    """An element with a sentence of gputui's, in which backquotes mark code."""
    parts = message.split("`") if message.count("`") % 2 == 0 else [message]
    return tag(name, *(tag("code", part) if index % 2 else part for index, part in enumerate(parts)))


def definitions(pairs: Iterable[tuple[str, str]]) -> Element | None:
    rows = [tag("div", tag("dt", label), tag("dd", value)) for label, value in pairs]
    return tag("dl", *rows) if rows else None


def section(heading: str, *children: Element | None) -> Element | None:
    """A section, unless it would be empty."""
    has_content = any(child is not None for child in children)
    return tag("section", tag("h2", heading), *children) if has_content else None


def group(name: str, children: Iterable[Element | None]) -> Element | None:
    """An element around others, unless there are none."""
    present = [child for child in children if child is not None]
    return tag(name, *present) if present else None

"""Decoding text that another program has written, and making it safe to show."""

import codecs
import re

_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)?|[ -/]*[0-~])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """The text without escape codes and control characters, and with ordinary spaces. Newlines stay."""
    return _CONTROL.sub("", _ESCAPE.sub("", text)).expandtabs(4).replace("\N{NO-BREAK SPACE}", " ")


def encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    head = start[:200]
    if len(head) > 8 and not any(head[1::2]) and all(head[::2]):
        return "utf-16-le"
    return "utf-8-sig"

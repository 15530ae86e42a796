"""Making text from another program safe to show."""

import re

_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)?|[ -/]*[0-~])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """The text without escape codes and control characters, and with ordinary spaces. Newlines stay."""
    return _CONTROL.sub("", _ESCAPE.sub("", text)).expandtabs(4).replace("\N{NO-BREAK SPACE}", " ")

"""UsageError, for mistakes that the user can fix, and suggestions for a misspelt name."""

from collections.abc import Iterable


class UsageError(Exception):
    """A bad flag, preset or file. It is shown as a short message, with no traceback."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    from difflib import get_close_matches

    choices = sorted(known)
    near = get_close_matches(word.lower(), choices, n=1) or [
        choice for choice in choices if word and word in choice
    ]
    return f"Did you mean '{near[0]}'?" if near else f"Choose from: {', '.join(choices)}."

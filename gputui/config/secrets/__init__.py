"""Masking secrets. `masked` is the one function for all that is stored in records, or exported."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar, cast

import msgspec

from gputui.config.secrets.heuristics import is_secret, looks_random, suspicion_of

MASK = "***"
Value = TypeVar("Value")

_NAME = r"[A-Za-z_][\w.-]{0,80}"
_NAMED = re.compile(
    rf"(?<![\w.-])(?:(?P<flag>--?{_NAME}) +(?!--)"  # --key VALUE
    rf"|(?P<listed>--?{_NAME})['\"], *(?!['\"]--)"  # '--key', 'VALUE'
    rf"|-*(?P<name>{_NAME})(?P<sign>\\?['\"]?(?:=| = | ?: ?))(?:(?i:Bearer|Basic|Token) )?)"
)
_VALUE = re.compile(
    r"""(?P<quote>\\?['"])(?P<quoted>.*?)(?:(?P=quote)|$)|(?P<bare>[^\s'"&;]+)""", re.MULTILINE
)
_IS_CODE = re.compile(r"lambda\b|[\w.]*[(\[{]")
_BY_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|wandb_v1_\w{20,}|xox[a-z]-[\w-]{10,}|AIza[\w-]{30,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)"
    r"|(?<=Bearer )[\w.~+/=-]+|(?<=login )[0-9a-f]{40}|(?<=/bot)\d+:[\w-]+"
    r"|(?<=PRIVATE KEY-----)[\s\w+/=\\]{20,}"
)
_USER_IN_AN_ADDRESS = re.compile(
    r"://(?:[^/\s:@'\"]*:(?!\d+/)([^\s'\"]{1,300})|(?!git@)([^/\s:@'\"]+))@(?=[\w.-])"
)
_PATH_OF_A_WEBHOOK = re.compile(
    r"://(?:[\w.-]*(?:hooks?\.|ntfy\.|hc-ping\.)[\w.:-]*|[^\s'\"]{1,200}?"
    r"(?:/(?:incoming-?)?(?:web)?hooks?\w{0,2}(?=/[^\s'\"]{8})|/services(?=/T\w+/B\w+/)))/([^\s'\"]+)"
)
_PASSWORD_FOR_CURL = re.compile(r"\bcurl\b[^\n]{0,300}? (?:-u|--user) ['\"]?[^\s:]+:([^\s'\"]+)")
_A_LONG_WORD = re.compile(r"[A-Za-z0-9_]{20,}")
_A_FLAG = re.compile(rf"--?{_NAME}")
_A_DECLARED_NAME = re.compile(r"[a-z_]+")
_SHORTEST_KNOWN = 6


def masked(value: Value, known: Collection[str] = ()) -> Value:
    """A text, the words of a command, a mapping or a record, with *** for each secret anywhere in it.

    `known` are values that count as secrets wherever they stand, as when an exception repeats one.
    """
    return cast(Value, _Masker(known).mask(value))


def secrets_in(command: list[str], environment: Mapping[str, str]) -> set[str]:
    """The values to give to `masked` as `known`."""
    masker = _Masker(())
    masker.mask([command, dict(environment)])
    return {value for value in masker.found if len(value) >= _SHORTEST_KNOWN and not value.startswith("/")}


def program_only(line: str) -> str:
    """A shell's line without its arguments, any of which may be a secret that has no shape to tell by."""
    program, *rest = line.split() or [""]
    if not re.fullmatch(r"[\w./~+-]+", program):
        return MASK
    return f"{program} {MASK}" if rest else program


class _Masker:
    def __init__(self, known: Collection[str]) -> None:
        self.found: set[str] = set()
        self._known = sorted(known, key=len, reverse=True)

    def mask(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return [self._word(before, item) for before, item in zip([None, *value], value, strict=False)]
        if isinstance(value, dict):
            return {key: self._named(key, item) for key, item in value.items()}
        if isinstance(value, msgspec.Struct):
            fields = msgspec.structs.asdict(value)
            return msgspec.structs.replace(value, **{name: self.mask(item) for name, item in fields.items()})
        return value

    def _word(self, before: object, word: Any) -> Any:
        follows_a_flag = (
            isinstance(before, str) and _A_FLAG.fullmatch(before) and not str(word).startswith("--")
        )
        if before in ("login", "--relogin") and re.fullmatch("[0-9a-f]{40}", str(word)):
            return self._hidden(word)
        return self._named(before, word) if follows_a_flag else self.mask(word)

    def _named(self, name: object, value: Any) -> Any:
        if isinstance(name, str) and isinstance(value, str | int) and is_secret(name, str(value)):
            return self._hidden(str(value))
        return self.mask(value)

    def _hidden(self, secret: str) -> str:
        self.found.add(secret)
        return MASK

    def _text(self, text: str) -> str:
        # A record's kind must stay as it is, even if it is somebody's password too.
        for secret in () if _A_DECLARED_NAME.fullmatch(text) else self._known:
            text = text.replace(secret, MASK)
        spans = [*_named_spans(text), *(found.span() for found in _BY_SHAPE.finditer(text))]
        for pattern in (_USER_IN_AN_ADDRESS, _PATH_OF_A_WEBHOOK, _PASSWORD_FOR_CURL) if ":" in text else ():
            spans += [found.span(found.lastindex or 0) for found in pattern.finditer(text)]
        spans += [found.span() for found in _A_LONG_WORD.finditer(text) if _is_a_random_word(found[0])]
        pieces, shown_from = [], 0
        for start, end in sorted(spans):
            if start >= shown_from:
                pieces += [text[shown_from:start], self._hidden(text[start:end])]
            shown_from = max(shown_from, end)
        return "".join([*pieces, text[shown_from:]])


def _named_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the secret values of flags, assignments, JSON and an address's query lie."""
    read_to = 0
    for named in _NAMED.finditer(text):
        name, sign = named["flag"] or named["listed"] or named["name"], named["sign"]
        may_have_one = named.start() >= read_to and suspicion_of(name) != "none"
        if not (may_have_one and (found := _VALUE.match(text, named.end()))):
            continue
        group = "quoted" if found["quote"] else "bare"
        value, start = found[group], found.start(group)
        before = text[max(named.start() - 2, 0) : named.start()]
        is_in_a_call = sign == "=" and group == "bare" and before.endswith(("(", ", "))
        is_in_prose = is_in_a_call or sign in (":", ": ", " : ", " :", " = ")
        if group == "bare" and (is_in_prose or sign not in (None, "=")):
            if _IS_CODE.match(value):
                continue
            value = value.rstrip(",.)]}")
        if is_secret(name, value, is_in_prose=is_in_prose):
            read_to = start + len(value)
            yield start, read_to


def _is_a_random_word(word: str) -> bool:
    """The names of C++ symbols, which start with _Z, look random too."""
    return not word.startswith("_Z") and any(map(looks_random, word.split("_")))

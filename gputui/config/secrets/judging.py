"""Whether a value is a secret: by the words of its name, and by its own shape."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from gputui.protocol.logged import words_of

Suspicion = Literal["none", "some", "certain"]
"""With some, a value is masked unless it reads as an ordinary setting."""

_ALWAYS_SECRET = re.compile(
    r".*(secrets?|passw(or)?d|passphrase|webhook|credentials?|(api|access|secret|auth|priv(ate)?)(key|token))"
    r"|creds|auth|authorization|bearer|cookie|dsn|jwt"
)
_MAY_BE_SECRET = frozenset(("key", "token", "pass", "pwd", "pw", "pat", "sig", "signature", "sas", "hook"))
"""These are secrets by themselves and after a word of _GRANTS_ACCESS, but not in pad_token or sort_key."""
_GRANTS_ACCESS = frozenset(
    """api access secret private priv auth oauth session refresh bearer signing encryption license master
    admin root user login account service client app bot project workspace subscription storage deploy db
    database sql mysql pg postgres redis mongo smtp mail ftp ssh proxy registry hf hub huggingface wandb comet
    neptune mlflow clearml swanlab kaggle roboflow openai anthropic gemini google aws amz s3 gcp gcs azure
    github gh gitlab slack discord telegram""".split()  # noqa: SIM905
)
_NAMES_A_TOKEN_OF_TEXT = frozenset(
    """pad eos bos eot eod eol unk sep cls mask max min num per special start end stop image img video audio
    placeholder initializer class prefix suffix next first last new target label blank""".split()  # noqa: SIM905
)
_SAYS_NOTHING = frozenset(("id", "value", "val", "str", "string", "b64", "base64", "url", "uri", "header"))
_NO_VALUE = re.compile(r"(?i)|true|false|yes|no|on|off|none|null|\*+|\$\{?\w+\}?|\$\(.*|\$\{.*\}|\{\w*\}")
_A_SMALL_NUMBER = re.compile(r"-?\d{1,4}(\.\d+)?")
_A_PATH = re.compile(r"(~|\.{1,2})?/[\w./-]*")
_A_SPECIAL_TOKEN = re.compile(r"<.{0,30}>|\[[A-Z]+\]")
_PLAIN_WORDS = re.compile(r"[A-Za-z][a-z]{0,13}\d?([_./@, -][A-Za-z]?[a-z]{0,13}\d?)*")
_LEAST_RANDOM_CHARS, _LEAST_CHANGES = 20, 0.42


@lru_cache(maxsize=4096)
def suspicion_of(name: str) -> Suspicion:
    """By the last word that says what it is: hf_token is one, and max_new_tokens and token_file are not."""
    words = [word.rstrip("0123456789") or word if word != "s3" else word for word in words_of(name)]
    while len(words) > 1 and (words[-1] in _SAYS_NOTHING or words[-1].isdigit()):
        if words[-2:] == ["token", "id"]:
            return "none"
        words.pop()
    if not words or words[0] == "no":
        return "none"
    *before, last = words
    if _ALWAYS_SECRET.fullmatch(last):
        return "certain"
    if last not in _MAY_BE_SECRET:
        return "none"
    if not before or _GRANTS_ACCESS.intersection(before):
        return "certain"
    if last == "token":
        return "none" if _NAMES_A_TOKEN_OF_TEXT.intersection(before) else "certain"
    return "certain" if name.isupper() else "some"


def is_secret(name: str, value: str, *, is_in_prose: bool = False) -> bool:
    """In prose and in code, as in "missing key: encoder.weight", a bare name says less."""
    suspicion = suspicion_of(name)
    if suspicion == "none" or _NO_VALUE.fullmatch(value):
        return False
    is_bare = name.lstrip("-").lower() in _MAY_BE_SECRET
    if suspicion == "certain" and not is_bare:
        return True
    is_a_path = _A_PATH.fullmatch(value) and not any(map(looks_random, re.findall("[A-Za-z0-9]+", value)))
    if is_a_path or _A_SMALL_NUMBER.fullmatch(value) or _A_SPECIAL_TOKEN.fullmatch(value):
        return False
    return (is_bare and not is_in_prose) or not _PLAIN_WORDS.fullmatch(value)


def looks_random(word: str) -> bool:
    """Whether letters of both cases and digits alternate as no name's do. A hash in hex has only one case."""
    if len(word) < _LEAST_RANDOM_CHARS or word.lower() == word or word.upper() == word:
        return False
    kinds = [(character.isdigit(), character.isupper()) for character in word]
    changes = sum(one != other for one, other in pairwise(kinds))
    return changes >= _LEAST_CHANGES * len(word)

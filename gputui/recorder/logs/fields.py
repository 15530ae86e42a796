"""What the name of a number means, whether it stood in a line of text, a JSON object or a table's header."""

import re
from functools import lru_cache
from typing import NamedTuple

LOOKED_FOR = (
    "a loss or a step time in `key: value`, `key=value`, dict or JSON lines, progress bars, "
    "trainer_state.json, or a table with a loss column"
)

VALIDATION = frozenset(("val", "valid", "validation", "eval", "evaluation", "test", "dev"))
_AVERAGE = frozenset(("avg", "average", "mean", "epoch", "smoothed", "ema"))
_NEVER = frozenset(
    ("scale", "scaler", "best", "final", "min", "max", "weight", "coef", "ppl", "std", "patience")
)
_PLAIN = frozenset(
    ("loss", "losses", "train", "training", "trn", "tr", "step", "iter", "batch", "lm", "total", "value")
    + ("running", "current", "metrics", "global")
)
_COUNTERS = frozenset(("step", "iter", "iteration", "it", "itr", "batch", "update"))
_COUNTER_PREFIXES = frozenset(("global", "train", "trainer", "training", "num", "idx", "cur", "current"))
_STEP_TIMES = re.compile(
    r"(.* )?(dt|step avg|(step|iter|iteration|batch) time|time per (step|iter|iteration|batch))"
)
_RENAMED = {
    "learning rate": "lr",
    "lr": "lr",
    "grad norm": "grad_norm",
    "norm": "grad_norm",
    "gnorm": "grad_norm",
}
_NOT_CHARTED = re.compile(
    r"\b(eta|v num|rank|time|timestamp|runtime|elapsed|size|number|consumed|seed|pid|remaining"
    r"|steps|iterations|per second)\b"
)


class Meaning(NamedTuple):
    role: str
    """loss, average, part, val_loss, counter, epoch, step_time, time, data_time, other or nothing."""
    name: str = ""
    """Of its series."""
    says_train: bool = False
    unit: str = ""
    alias: str = ""
    """For a loss whose name is taken by another on its line, as in "D loss 0.7, G loss 1.9"."""


NOTHING = Meaning("nothing")


def words_of(key: str) -> list[str]:
    return re.findall(r"[a-z0-9@]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", key).lower())


@lru_cache(maxsize=4096)
def meaning(key: str) -> Meaning:
    """`key` may start with words of the text before it, as in "GiB loss"."""
    *before, last = key.split() or [""]
    if last.lower() == "value" and before:
        *before, last = before
    own, words = words_of(last), words_of(key)
    if not own:
        return NOTHING
    if "loss" in own or "losses" in own:
        found = _loss(own, words_of(" ".join(before[-2:])))
        return found._replace(alias="_".join([*words_of(" ".join(before[-1:])), *own]))
    if "loss" in words:
        return NOTHING
    unit = words.pop() if words[-1] in ("ms", "s", "sec", "seconds") and len(words) > 1 else ""
    phrase = " ".join(words)
    if _STEP_TIMES.fullmatch(phrase) or (unit == "ms" and phrase == "step"):
        return Meaning("step_time", "step_ms", unit=unit[:2].replace("se", "s"))
    if own in (["time"], ["took"]) and words[-2:-1] not in (["total"], ["elapsed"], ["epoch"], ["data"]):
        return Meaning("time", "step_ms")
    if phrase.endswith(("data", "data time")):
        return Meaning("data_time", "data_ms")
    counted = [word for word in own if word not in _COUNTER_PREFIXES]
    if len(counted) == 1 and (counted[0] in _COUNTERS or own == ["num", "updates"]):
        return Meaning("counter") if "per" not in words else NOTHING
    if own[-1] == "epoch" and len(counted) == 1:
        return Meaning("epoch")
    for known, name in _RENAMED.items():
        if phrase == known or phrase.endswith(f" {known}") or (known == "lr" and own[0] == "lr"):
            return Meaning("known", name)
    return NOTHING if _NOT_CHARTED.search(phrase) else Meaning("other", "_".join(own))


def _loss(own: list[str], before: list[str]) -> Meaning:
    around = {*own, *before[-1:]}
    says_train = bool({*own, *before} & {"train", "training", "trn"})
    if around & _NEVER:
        return NOTHING
    extra = [word for word in own if word not in _PLAIN | VALIDATION | _AVERAGE]
    if around & VALIDATION or (set(before) & VALIDATION and not says_train):
        return Meaning("part", "_".join(own)) if extra else Meaning("val_loss", "val_loss")
    if extra:
        return Meaning("part", "_".join(own))
    averaged = set(own) & _AVERAGE or set(before) & (_AVERAGE - {"epoch"})
    # torchtitan's name for the mean over ranks, not over time.
    return Meaning("average" if averaged and "global" not in own else "loss", "loss", says_train)

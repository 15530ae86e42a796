"""What the name of a number means, whether it stood in a line of text, a JSON object or a table's header."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from gputui.protocol.logged import SeriesName, declared, stored_name, words_of
from gputui.protocol.series import Source, StepSeries

LOOKED_FOR = (
    "a loss or a step time in `key: value`, `key=value`, dict or JSON lines, progress bars, "
    "trainer_state.json, or a table with a loss column"
)

VALIDATION = frozenset(("val", "valid", "validation", "eval", "evaluation", "test", "dev"))
_AVERAGE = frozenset(("avg", "average", "mean", "epoch", "smoothed", "ema"))
_NOT_A_LOSS = frozenset(
    ("scale", "scaler", "best", "final", "min", "max", "weight", "coef", "ppl", "std", "patience")
)
"""Beside "loss", these words mark a number that is never read as the training loss."""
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
    "learning rate": StepSeries.LR,
    "lr": StepSeries.LR,
    "grad norm": StepSeries.GRAD_NORM,
    "norm": StepSeries.GRAD_NORM,
    "gnorm": StepSeries.GRAD_NORM,
}
_SET_BY_THE_READER = (StepSeries.TIME, StepSeries.PRINTED_STEP)
_NOT_CHARTED = re.compile(
    r"\b(eta|v num|rank|time|timestamp|runtime|elapsed|size|number|consumed|seed|pid|remaining"
    r"|steps|iterations|per second)\b"
)


FieldRole = Literal[
    "loss",
    "average",  # A loss that is averaged over steps.
    "part",  # One of several named losses.
    "val_loss",
    "counter",
    "epoch",
    "step_time",
    "time",  # A time that may be a step's, or the total so far.
    "data_time",
    "known",  # Another of gputui's own series, such as the learning rate.
    "other",
    "nothing",
]


class Meaning(NamedTuple):
    role: FieldRole
    name: SeriesName | None = None
    """The series that its value goes to."""
    says_train: bool = False
    unit: str = ""
    alias: SeriesName | None = None
    """The name for a loss whose own is taken by another on its line, as in "D loss 0.7, G loss 1.9"."""


NOTHING = Meaning("nothing")


def _column(words: list[str]) -> SeriesName:
    """The series for a name as it was printed. A log that prints one of gputui's times means that time."""
    name = "_".join(words)
    series = declared(name, Source.LOG)
    return series if series and series not in _SET_BY_THE_READER else stored_name(name, Source.LOG)


@lru_cache(maxsize=4096)
def meaning(key: str) -> Meaning:
    """What a number is, by its name. `key` may start with words of the text before, as in "GiB loss"."""
    *before, last = key.split() or [""]
    if last.lower() == "value" and before:
        *before, last = before
    own, words = words_of(last), words_of(key)
    if not own:
        return NOTHING
    if "loss" in own or "losses" in own:
        found = _loss(own, words_of(" ".join(before[-2:])))
        return found._replace(alias=_column([*words_of(" ".join(before[-1:])), *own]))
    if "loss" in words:
        return NOTHING
    unit = words.pop() if words[-1] in ("ms", "s", "sec", "seconds") and len(words) > 1 else ""
    phrase = " ".join(words)
    if _STEP_TIMES.fullmatch(phrase) or (unit == "ms" and phrase == "step"):
        return Meaning("step_time", StepSeries.STEP_MS, unit="s" if unit.startswith("s") else unit)
    if own in (["time"], ["took"]) and words[-2:-1] not in (["total"], ["elapsed"], ["epoch"], ["data"]):
        return Meaning("time", StepSeries.STEP_MS)
    if phrase.endswith(("data", "data time")):
        return Meaning("data_time", StepSeries.DATA_MS)
    counted = [word for word in own if word not in _COUNTER_PREFIXES]
    if len(counted) == 1 and (counted[0] in _COUNTERS or own == ["num", "updates"]):
        return Meaning("counter") if "per" not in words else NOTHING
    if own[-1] == "epoch" and len(counted) == 1:
        return Meaning("epoch")
    for known, name in _RENAMED.items():
        if phrase == known or phrase.endswith(f" {known}") or (known == "lr" and own[0] == "lr"):
            return Meaning("known", name)
    return NOTHING if _NOT_CHARTED.search(phrase) else Meaning("other", _column(own))


def _loss(own: list[str], before: list[str]) -> Meaning:
    around = {*own, *before[-1:]}
    says_train = bool({*own, *before} & {"train", "training", "trn"})
    if around & _NOT_A_LOSS or (before[:1] == ["best"] and before[-1] in VALIDATION | {"train", "training"}):
        return NOTHING
    extra = [word for word in own if word not in _PLAIN | VALIDATION | _AVERAGE]
    if around & VALIDATION or (set(before) & VALIDATION and not says_train):
        return Meaning("part", _column(own)) if extra else Meaning("val_loss", StepSeries.VAL_LOSS)
    if extra:
        return Meaning("part", _column(own))
    averaged = set(own) & _AVERAGE or set(before) & (_AVERAGE - {"epoch"})
    # torchtitan's name for the mean over ranks, not over time.
    return Meaning("average" if averaged and "global" not in own else "loss", StepSeries.LOSS, says_train)

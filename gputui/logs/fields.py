"""What the name of a number means, whether it stood in a line of text, a JSON object or a table's header."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from gputui.protocol.logged import SeriesName, declared, stored_name, words_of
from gputui.protocol.series import Source, StepSeries

LOOKED_FOR = (
    "a loss or a step time in `key: value`, `key=value`, dict or JSON lines, progress bars, "
    "trainer_state.json, a table with a loss column, or TensorBoard's scalars"
)

VALIDATION = frozenset(("val", "valid", "validation", "eval", "evaluation", "test", "dev"))
SPLIT_KEYS = ("split", "phase", "mode", "stage")
"""The names of a column or a key that says whether a row is from training or from validation."""
_AVERAGE = frozenset(("avg", "average", "mean", "epoch", "smoothed", "ema"))
_NOT_A_LOSS = frozenset(
    ("scale", "scaler", "best", "final", "min", "max", "weight", "coef", "ppl", "std", "patience")
)
"""Beside "loss", these words mark a number that is never read as the training loss."""
_SETTINGS = frozenset(
    ("alpha", "beta", "gamma", "lambda", "weights", "coeff", "factor", "ratio", "multiplier", "num", "eps")
    + ("margin", "temperature", "threshold", "type", "fn", "every", "interval", "freq", "window")
)
"""After "loss", these words mark a setting: focal_loss_alpha is one, and alpha_loss is a loss."""
_KINDS_OF_LOSS = frozenset(
    ("d", "g", "gen", "generator", "disc", "discriminator", "actor", "critic", "policy", "value", "q")
    + ("entropy", "kl", "recon", "reconstruction", "cls", "reg", "box", "aux", "style", "content")
    + ("teacher", "student", "mask", "seg", "bbox", "distill", "contrastive", "perceptual", "adversarial")
)
"""Before "loss" and a space, these words are part of its name."""
_METRIC = re.compile(
    r"(acc|accuracy|top|prec|precision|recall|map|ap|f|rouge)@?\d+|acc|accuracy|precision|recall|auc|auroc"
    r"|rewards?|rew|return|score|bleu|ppl|perplexity|m?iou|dice|mae|r?mse|nll|wer|cer|psnr|ssim|fid|map"
)
MAY_NAME_A_METRIC = (
    r"acc|top.?[15]|prec|recall|au(ro)?c|rew|return|score|bleu|rouge|ppl|perpl|iou|dice|mse|mae"
)
"""A quick test of a line that has no loss, step or epoch."""
_PLAIN = frozenset(
    ("loss", "losses", "train", "training", "trn", "tr", "step", "iter", "batch", "lm", "total", "value")
    + ("running", "current", "metrics", "global")
)
_BEFORE_ANY_LOSS = _PLAIN | {"info", "debug", "the", "with", "ms", "s"}
_COUNTERS = frozenset(("step", "iter", "iteration", "it", "itr", "batch", "update"))
_OTHER_COUNTERS = (
    ["num", "updates"],
    ["current", "steps"],
    ["global", "steps"],
    ["global", "step", "max", "steps"],
    ["time", "total", "timesteps"],
)
_COUNTER_PREFIXES = frozenset(("global", "train", "trainer", "training", "num", "idx", "cur", "current"))
_STEP_TIMES = re.compile(
    r"(.* )?(dt|step avg|(step|iter|iteration|batch) time|time per (step|iter|iteration|batch)"
    r"|step timing( in)?|timing s step)"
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
    r"\b(eta|v num|rank|time|timestamp|runtime|elapsed|size|number|consumed|seed|pid|remaining|percentage"
    r"|steps|iterations|per second)\b"
)


FieldRole = Literal[
    "loss",
    "average",  # A loss that is averaged over steps.
    "part",  # One of several named losses.
    "val_loss",
    "counter",
    "episode",  # It counts the steps of a line that has no other counter.
    "epoch",
    "step_time",
    "time",  # A time that may be a step's, or the total so far.
    "data_time",
    "known",  # Another of gputui's own series, such as the learning rate.
    "metric",  # A well-known measure of a model, such as its accuracy.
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
    """The name for a loss whose own is taken by another on its line, as in "loss 0.7, mask loss 0.2"."""
    is_test: bool = False
    """Whether a validation loss is called a test's. It gives way to one that is not."""


NOTHING = Meaning("nothing")


def _column(words: list[str]) -> SeriesName:
    """The series for a name as it was printed. A log that prints one of gputui's times means that time."""
    name = "_".join(words)
    series = declared(name, Source.LOG)
    return series if series and series not in _SET_BY_THE_READER else stored_name(name, Source.LOG)


@lru_cache(maxsize=4096)
def is_of_validation(name: str) -> bool:
    return not VALIDATION.isdisjoint(words_of(name))


def in_validation(means: Meaning, label: str) -> Meaning:
    """The meaning of a number that stands under a label such as "Test set" or "Validation"."""
    if means.says_train or not means.name or is_of_validation(means.name):
        return means
    prefix = _prefix_for(label.lower())
    if means.role in ("loss", "average"):
        return Meaning("val_loss", StepSeries.VAL_LOSS, is_test=prefix == "test")
    return means._replace(name=_column([prefix, means.name])) if means.role in ("metric", "part") else means


def _prefix_for(label: str) -> str:
    return next((prefix for prefix in ("test", "eval", "dev") if label.startswith(prefix)), "val")


def is_plain_loss(means: Meaning) -> bool:
    """Whether nothing before a loss's name may make it one part among others."""
    return means.says_train or _BEFORE_ANY_LOSS.issuperset(words_of(means.alias or ""))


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
        word_before = words_of(" ".join(before[-1:]))
        found, alias = _loss(own, words_of(" ".join(before[-2:]))), _column([*word_before, *own])
        if found.role in ("loss", "average") and word_before and word_before[-1] in _KINDS_OF_LOSS:
            return Meaning("part", alias, found.says_train)
        return found._replace(alias=alias)
    if "loss" in words:
        return NOTHING
    unit = words.pop() if words[-1] in ("ms", "s", "sec", "seconds") and len(words) > 1 else ""
    phrase = " ".join(words)
    if words[-1] == "time" and not VALIDATION.isdisjoint(words):
        return NOTHING
    if _STEP_TIMES.fullmatch(phrase) or (unit == "ms" and phrase == "step"):
        return Meaning("step_time", StepSeries.STEP_MS, unit="s" if unit.startswith("s") else unit)
    if own in (["time"], ["took"]) and words[-2:-1] not in (["total"], ["elapsed"], ["epoch"], ["data"]):
        return Meaning("time", StepSeries.STEP_MS)
    if phrase.endswith(("data", "data time")):
        return Meaning("data_time", StepSeries.DATA_MS)
    counted = [word for word in own if word not in _COUNTER_PREFIXES]
    if (len(counted) == 1 and counted[0] in _COUNTERS) or own in _OTHER_COUNTERS:
        return Meaning("counter") if "per" not in words else NOTHING
    if own == ["episode"]:
        return Meaning("episode") if "per" not in words else NOTHING
    if own[-1] == "epoch" and len(counted) == 1:
        return Meaning("epoch")
    for known, name in _RENAMED.items():
        if phrase == known or phrase.endswith(f" {known}") or (known == "lr" and own[0] == "lr"):
            return Meaning("known", name)
    if _NOT_CHARTED.search(phrase):
        return NOTHING
    if not any(map(_METRIC.fullmatch, own)) or _SETTINGS.intersection(own) or "grad" in words:
        return Meaning("other", _column(own))
    return _metric(own, words_of(" ".join(before[-2:])))


@lru_cache(maxsize=4096)
def meaning_of_name(name: str) -> Meaning:
    """What the name of a column or a tag means. All its words belong to the name."""
    name = re.sub(r"[()\[\]*]", " ", name)
    means = meaning(name)
    if means.role in ("other", "nothing", "metric") or (means.role == "loss" and not is_plain_loss(means)):
        return meaning("_".join(name.split()))
    return means


def _metric(own: list[str], before: list[str]) -> Meaning:
    """Takes the words that tell two metrics apart into the name: val acc, best acc, average reward."""
    labels = [_prefix_for(word) for word in before if word in VALIDATION][:1]
    kinds = [word for word in before if word in ("best", "max", "min", "avg", "average", "mean", "running")]
    says_train = bool({*own, *before} & {"train", "training", "trn"}) and not labels
    return Meaning("metric", _column([*kinds, *labels, *own]), says_train)


def _loss(own: list[str], before: list[str]) -> Meaning:
    around = {*own, *before[-1:]}
    says_train = bool({*own, *before} & {"train", "training", "trn"})
    if around & _NOT_A_LOSS or (before[:1] == ["best"] and before[-1] in VALIDATION | {"train", "training"}):
        return NOTHING
    at = max(index for index, word in enumerate(own) if word in ("loss", "losses"))
    if _SETTINGS.intersection(own[at + 1 :]) and own[0] not in ("loss", "losses"):
        return NOTHING
    extra = [word for word in own if word not in _PLAIN | VALIDATION | _AVERAGE]
    extra += [word for word in own[:at] if word == "value"]
    # add_scalars("Training vs. Validation Loss", ...) ends each name with its own word.
    is_validation = around & VALIDATION or (set(before) & VALIDATION and not says_train)
    if is_validation and own[-1] not in ("train", "training"):
        if extra:
            labels = [] if VALIDATION.intersection(own) else ["val"]
            return Meaning("part", _column([*labels, *own]))
        return Meaning("val_loss", StepSeries.VAL_LOSS, is_test="test" in {*own, *before})
    if extra:
        return Meaning("part", _column(own), says_train)
    averaged = set(own) & _AVERAGE or set(before) & (_AVERAGE - {"epoch"})
    # torchtitan's name for the mean over ranks, not over time.
    return Meaning("average" if averaged and "global" not in own else "loss", StepSeries.LOSS, says_train)

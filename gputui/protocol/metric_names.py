"""What the name of a script's own metric says, however it is spelt."""

from __future__ import annotations

import re
from functools import lru_cache

from gputui.protocol.logged import is_loss, words_of

_SAME_AS = {
    **dict.fromkeys(("valid", "validation", "validate", "validating", "eval", "evaluation", "dev"), "val"),
    **dict.fromkeys(("evaluating", "vld", "heldout", "holdout"), "val"),
    **dict.fromkeys(("training", "trn", "tr"), "train"),
    "testing": "test",
    "losses": "loss",
    "accuracy": "acc",
    "perplexity": "ppl",
    "average": "avg",
    "mean": "avg",
}
_FILLERS = frozenset(("metrics", "charts", "scalars", "logged", "set", "value"))
_PLAIN = frozenset(("loss", "avg", "epoch", "total", "step", "batch", "iter", "running", "all", "overall"))
_RECORDS = frozenset(("best", "min", "max", "lowest", "std", "prev", "previous", "last"))
_RUN_TOGETHER = re.compile(r"\b(v|val|valid|validation|eval|test|dev|train)(loss|acc|accuracy)\b")
_QUALITY = re.compile(
    r"loss|\bacc|\bauc|\bauroc|precision|recall|\berr|score|reward|return|entropy|elbo|success|epsilon|rouge"
    r"|\b(ppl|f1|r?mse|mae|r2|bleu|wer|cer|m?iou|dice|m?ap\d*|psnr|ssim|bpb|bpc|nll|top\d?|kl|fid|rew)\b"
)
SPLITS = ("train", "val", "test")
_SPLITS = frozenset(SPLITS)
_COUNTS = frozenset(("epoch", "step", "iter", "iteration", "global", "trainer", "train", "batch", "current"))


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> frozenset[str]:
    """Its words in one spelling and in no order, so that Accuracy/valid and val_acc are equal."""
    phrase = " ".join(words_of(name)).replace("learning rate", "lr")
    phrase = _RUN_TOGETHER.sub(lambda both: f"{'val' if both[1] == 'v' else both[1]} {both[2]}", phrase)
    words = frozenset(_SAME_AS.get(word, word) for word in phrase.split())
    last_part = meaning_of(name.rpartition("/")[2]) if "/" in name else words
    if (
        len(words & _SPLITS) > 1 and len(last_part & _SPLITS) == 1
    ):  # As in "Training vs. Validation Loss/Training".
        words = words - _SPLITS - {"vs", "and"} | last_part
    return words - _FILLERS or frozenset([name])


def is_held_out(name: str) -> bool:
    """Whether it is measured on validation or test data."""
    return not meaning_of(name).isdisjoint(("val", "test"))


def is_plain_loss(name: str, split: str) -> bool:
    """Whether it is the whole loss on one of SPLITS. A loss that names none is the training's."""
    words = meaning_of(name)
    return "loss" in words and words - _PLAIN in ({split}, set() if split == "train" else {split})


def is_some_loss(name: str, split: str) -> bool:
    """The same for any loss there, such as val_box_loss, but for no record of one, such as best_val_loss."""
    words = meaning_of(name)
    return words & _SPLITS == {split} and "loss" in words and is_loss(name) and words.isdisjoint(_RECORDS)


def is_quality(name: str) -> bool:
    """Whether it is one of the usual measures of a model, such as a loss, an accuracy or a reward."""
    return _QUALITY.search(" ".join(meaning_of(name))) is not None


def is_a_result(name: str) -> bool:
    """The same, without the losses and other terms of the training itself."""
    words = meaning_of(name)
    return is_quality(name) and (is_held_out(name) or words.isdisjoint(("loss", "kl", "entropy", "epsilon")))


def is_a_counter(name: str) -> bool:
    return meaning_of(name) <= _COUNTS and meaning_of(name) != {"train"}


def is_learning_rate(name: str) -> bool:
    return "lr" in meaning_of(name)

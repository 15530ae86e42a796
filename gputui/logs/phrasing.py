"""Rewriting the usual ways of wording a metric into `name: value`, before a line's pairs are read."""

import re

_LOG_PREFIX = re.compile(
    r"^\W*(?:\d[\d/-]+[ T_]\d\d:[\d:,.]+\W*)?(?:[\w.]+ [-|] )?"
    r"(?:(?:INFO|DEBUG|WARNING)\b\W*(?:(?<=:)[\w.]+:)?)"
)
_WRAPPED = re.compile(r"\b(?:tensor|array|np\.\w+)\(\[?|,? device='[\w:]+'|,? (?:grad_fn=<\w+>|dtype=[\w.]+)")
_PLACE = re.compile(
    r"(?i)(?<=[a-z1]) ?(?:\b(?:after|at|for|in|on|of) |[(\[]|@ ?)"
    r"((?:epoch|step|iter|iteration|episode|update)s? ?#?\d+(?:/\d+)?"
    r"|\d+ (?:step|epoch|example|sample|iteration)s?)"
    r"[)\]]? ?(?:[:=]|is\b)(?= ?(?:[-+.\d]|nan|inf))"
)
_ON_A_SPLIT = re.compile(
    r"(?i)\b(accuracy|loss)\b[^:=,|]{0,50}?\b(?:on|of|for)\b[^:=,|]{0,30}?\b(test|val\w*|train\w*)\b[^:=,|]{0,20}[:=]"
)
_QUALIFIER = re.compile(
    r"(?i)(?<=\w) ?\((?!(?:[mu]?s|sec\w*|min|[kmg]i?b|db)\))"
    r"([a-z][\w@-]{0,11}(?:\(\w{1,4}\))?)\)(?= ?[:=] ?[-+.\d])"
)
"""A word in brackets that tells two metrics apart. A unit is none."""
_NUMBER = r"([-+]?[\d.]+(?:e[-+]?\d+)?%?|nan|inf)"
_BOTH_SPLITS = re.compile(
    rf"(?i)\b(train\w*) ?/ ?(val[a-z]*|eval|dev|test)[ _]([a-z]\w{{0,30}}) ?[:=]? ?{_NUMBER} ?/ ?{_NUMBER}"
)
_SPLITS_AFTER = re.compile(
    rf"(?i)\b([a-z]\w{{0,30}}) ?[:=]? ?{_NUMBER} \((train\w*)\)[,/ ]+{_NUMBER} \((val[a-z]*|eval|dev|test)\)"
)
STARRED_RESULT = re.compile(r"(?:^|(?<=\s))\* +(?=(Acc|Prec)@1 )")
"""torch's ImageNet example, and the many scripts after it, end an evaluation so."""
_EMA_AFTER = re.compile(r"^(\w+) \(EMA\):")


def plainly(line: str) -> str:
    """The line without a logger's prefix, and with each name right before its value.

    | Loss after epoch 3: 0.5        | Loss: 0.5, epoch 3                |
    | Accuracy on the test set: 91%  | test Accuracy: 91%                |
    | Acc(top5): 0.9                 | Acc top5: 0.9                     |
    | loss 0.5 (train), 0.6 (val)    | train loss: 0.5, val loss: 0.6    |
    | train/val loss: 0.5/0.6        | train loss: 0.5, val loss: 0.6    |
    """
    line = _WRAPPED.sub("", _LOG_PREFIX.sub("", STARRED_RESULT.sub("Test: ", line)))
    line = _SPLITS_AFTER.sub(r"\3 \1: \2, \5 \1: \4", _EMA_AFTER.sub(r"EMA: \1:", line))
    if place := _PLACE.search(line):
        counter = place[1] if place[1][0].isalpha() else ""
        line = f"{line[: place.start()]}:{line[place.end() :]}, {counter}"
    line = _QUALIFIER.sub(lambda found: " " + found[1].replace("(", " ").rstrip(")"), line)
    return _BOTH_SPLITS.sub(r"\1 \3: \4, \2 \3: \5", _ON_A_SPLIT.sub(r"\2 \1:", line))

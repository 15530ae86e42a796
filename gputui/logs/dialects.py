"""Rewording the lines of those trainers whose own wording would mislead the general reader of logs."""

import re

from gputui.logs.phrasing import STARRED_RESULT

_LLM_C = re.compile(r"s:\d+ (trl|tel|eval):")
_LLM_C_NAMES = {"s": "step", "trl": "loss", "tel": "val_loss", "eval": "eval_accuracy"}

_REWORDINGS = (
    ("@1 ", STARRED_RESULT, "Test: "),
    # torchtitan's validation has the training's step.
    ("validate step", re.compile(r"\bvalidate step:"), "validation: at step:"),
    ("on test set", re.compile(r"\bvalidation (loss at .{0,40}?) on test set"), r"test \1"),
    # Where none of the losses since its last line was finite, Megatron prints only their count.
    (
        "nan iterations",
        re.compile(r"^(?!.*loss: )(.*)number of nan iterations: +[1-9]\d*"),
        r"\1lm loss: nan",
    ),
    # LitGPT repeats its last validation loss on every line.
    ("loss train:", re.compile(r"\| loss train: (\S+), val: \S+ (?=\| iter time)"), r"| train loss: \1 "),
    ("train", re.compile(r"(?i)\b(loss) train(:? +\S+?,? )(val|valid)\b"), r"train \1\2\3 \1"),
)
"""For each: some text that is quick to look for, the pattern, and what to put in its place."""


def reworded(line: str) -> str:
    if _LLM_C.match(line):
        return re.sub(r"\w+(?=:)", lambda key: _LLM_C_NAMES.get(key[0], key[0]), line)
    for hint, pattern, replacement in _REWORDINGS:
        if hint in line:
            line = pattern.sub(replacement, line, count=1)
    return line

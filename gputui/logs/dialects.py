"""Rewording the lines of those trainers whose own wording would mislead the general reader of logs."""

import re

_LLM_C = re.compile(r"s:\d+ (trl|tel|eval):")
_LLM_C_NAMES = {"s": "step", "trl": "loss", "tel": "val_loss", "eval": "eval_accuracy"}

_REWORDINGS = (
    # The result of an evaluation in torch's ImageNet example.
    ("Acc@1", re.compile(r"\* +Acc@1 "), "Test: Acc@1 "),
    # torchtitan's validation has the training's step.
    ("validate step", re.compile(r"\bvalidate step:"), "validation: at step:"),
    ("on test set", re.compile(r"\bvalidation (loss at .{0,40}?) on test set"), r"test \1"),
    # Megatron leaves a loss that is not finite out of its mean, and only counts it.
    ("nan iterations", re.compile(r"number of nan iterations: +[1-9]\d*"), "lm loss: nan"),
    # LitGPT repeats its last validation loss on every line.
    ("loss train:", re.compile(r"\| loss train: (\S+), val: \S+ \|"), r"| train loss: \1 |"),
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

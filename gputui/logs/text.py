"""Reading a line of text: one general reader, and a few rules for the formats that would mislead it."""

import re
from typing import NamedTuple

from gputui.logs.dialects import reworded
from gputui.logs.fields import SPLIT_KEYS, VALIDATION, FieldRole, Meaning, in_validation, meaning
from gputui.logs.reading import Reading, from_fields
from gputui.protocol.limits import ends_of
from gputui.protocol.logged import is_loss
from gputui.protocol.series import StepSeries

_NUMBER = (
    r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*|,\d+(?![.\d]))?|\.\d+)(?:e[-+]?\d+)?"
    r"|[-+]?(?:nan|inf(?:inity)?)(?=ms\b|\b)"
)
_WORD = r"(?!(?:nan|inf|infinity)\b)[a-z_][\w/@.-]{0,60}"
_PAIR = re.compile(
    rf"(?<![\w@.])(?P<key>{_WORD}(?: {_WORD}){{0,3}})(?: ?\((?P<key_unit>ms|s)\))?[\"']?"
    rf"(?P<separator> {{0,30}}[:=]\s*|\s+)[\"'\[#]?(?:(?:(?:tf\.)?tensor|array|np\.float\d\d)\(\[?)?"
    rf"(?P<number>{_NUMBER})"
    r"(?: ?(?P<unit>ms|us|s)\b)?(?:\s*/\s*(?P<total>\d{1,15})(?![\d.]))?"
    r"(?: \( *(?P<mean>\d+\.\d+(?:e[-+]?\d+)?)\))?",
    re.IGNORECASE | re.ASCII,
)
# NaN and inf as YAML, old Windows C libraries and prose spell them.
_ODD_NON_FINITE = re.compile(
    r"(?:(?<![\w.])\.|\b1\.#[QS]?|(?<=loss )(?:is|was|became) )(nan|inf|ind)\d*\b", re.IGNORECASE
)
_UNREADABLE = re.compile(r"(?P<key>[\w/]*loss)[\"']? *[:=] *(?P<value>null\b|\*{3,})", re.IGNORECASE)
_COUNT = r"\d{1,15}"
_BAR = re.compile(
    rf"(?P<label>.*?)\s*(?<!\d)(?:\d{{1,3}}%\|[^|]*\|\s*(?P<at>{_COUNT})/(?P<of>{_COUNT})"
    rf"|(?P<count>{_COUNT})it)"
    r" \["
)
_BAR_LIES_WITHIN = 4_000
_RATE = re.compile(r"([\d.]+) ?(s/(?:it|step|batch)|(?:it|step|batch)/s)")
_KERAS = re.compile(r"\s*(\d{1,15})/(\d{1,15}|Unknown) (?:\[[=>.]+\]|[━─]+|- \d{1,15}s)")
_PER_STEP = re.compile(
    r"(?<![\w.])(\d+\.?\d*) ?(ms|us|s)/(?:step|it|iter|batch)\b|[|(] *(\d+\.?\d*) ms *[|,)]"
)
_BRACKETS = re.compile(
    rf"(?:(?:\[|Train: )({_COUNT})(?:/\d+)?\]?\s*)?"
    rf"\[ *({_COUNT})(?:/ *({_COUNT})(?: \( *\d+%\))?|, +({_COUNT}))\]"
)
_VALIDATING = re.compile(
    r"(?<![\w/-])(test|val|valid|validat(?:ion|ing|e)|eval|evaluat(?:ion|ing|e)|testing|sanity)"
    r"( set| epoch| step| results?| checking| dataloader| loss at| ?[:)\]|]| \[| \(EMA\))",
    re.IGNORECASE,
)
_SPLIT = re.compile(rf"\b(?:{'|'.join(SPLIT_KEYS)})[\"']?[:=] ?[\"']?({'|'.join(sorted(VALIDATION))})\b")
_VALIDATION_HEADING = re.compile(r"\s*(test|val|validation|eval|evaluation)( [a-z]+)?:\s*", re.IGNORECASE)
_HAS_A_PLACE = re.compile(r"step|iter|epoch|batch|\d/\d+\]", re.IGNORECASE)
_A_LABELS_COUNT = re.compile(r"(train|test|val)\w*: *(\d+ )?\[ *\d+/", re.IGNORECASE)
"""As in "Train: 5 [8/21]", where the label is no metric's name."""
_A_RESULT = re.compile(r"loss|acc\w*[:= ]+\d", re.IGNORECASE)
_NANOGPT_ESTIMATE = re.compile(r"\bstep \d+: train loss \S+, val loss \S+$")
_HUGGING_FACE = re.compile(
    r"\{(?:['\"][^{}]*)?['\"](?:eval_)?loss['\"]:.*['\"]epoch['\"]:|\{['\"]eval_.*epoch"
)
_CLOSING_AVERAGE = re.compile(r"^(?!.*['\"](?:eval_)?loss['\"]).*['\"]train_runtime['\"]")
_RUNTIME = re.compile(r"['\"]train_runtime['\"]: ['\"]?(\d{1,9}\.?\d*)['\",}]")
_ELAPSED = re.compile(r"['\"]elapsed_time['\"]: ['\"]([^'\"]{1,40})['\"].*remaining_time")
_JOBS_TOTAL = re.compile(
    r"current_steps\W+\d+\W+total_steps\W+(\d{1,15})|global_step/max_steps\W+\d+/(\d{1,15})"
)
_RICH_BAR = re.compile(
    rf"Epoch ({_COUNT})(?:/(-?{_COUNT}))?\s+[━╸╺-]*\s*({_COUNT})/({_COUNT}|--|\?)\s+[\d:]+ • \S+"
)
_WANDB_SUMMARY = re.compile(r"(^|\s)wandb: ")
"""wandb repeats the last value of each metric as a program ends, however it ends."""
_EPOCH_HEADER = re.compile(r"\s*Epoch (\d{1,15})(/\d{1,15})?\s*$")
_ROUNDED_TO_ZERO = re.compile(r"0\.0{2,5}")
"""A learning rate that is printed so is more likely small than 0."""
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_PLAIN_ROLES: tuple[FieldRole, ...] = (
    "loss",
    "average",
    "val_loss",
    "part",
    "counter",
    "epoch",
    "step_time",
    "time",
    "known",
    "data_time",
    "episode",
    "metric",
)


class Bar(NamedTuple):
    """One drawing of a progress bar."""

    at: int
    total: int
    """0 if it has none."""
    step_ms: float | None


def number(text: str, *, decimal_comma: bool = False) -> float:
    grouped = _THOUSANDS.fullmatch(text) and not (decimal_comma and text.count(",") == 1 and "." not in text)
    return float(text.replace(",", "" if grouped else "."))


def is_closing_average(line: str) -> bool:
    """Whether a line is Trainer's last. If Trainer counts tokens, every line has a train_runtime."""
    return "train_runtime" in line and _CLOSING_AVERAGE.match(line) is not None


def is_rich_bar(line: str) -> bool:
    return "•" in line and _RICH_BAR.search(line) is not None


def unreadable_loss(line: str) -> str | None:
    """The text in place of a line's loss, if that is null or stars: JSON's NaN, and Fortran's overflow."""
    found = _UNREADABLE.search(line)
    # A row of validation results may well have no training loss.
    if (
        found
        and meaning(found["key"]).role == "loss"
        and not re.search(r"loss\W{1,4}\d", line, re.IGNORECASE)
    ):
        return found["value"]
    return None


class TextReader:
    def __init__(self) -> None:
        self.bar: Bar | None = None
        """The bar on the last line, if it has no label, as Trainer's has none."""
        self._epoch: int | None = None
        self._heading = ""
        """The line before, if it only announces a validation's results."""
        self._keras_total: str | None = None

    def read(self, line: str) -> Reading | None:
        self.bar = None
        heading, self._heading = self._heading, line if _VALIDATION_HEADING.fullmatch(line) else ""
        if heading and "train" not in line.lower() and not _HAS_A_PLACE.search(line):
            line = f"{heading.split()[0].strip(':')}: {line}"
        return self._read(reworded(line))

    def _read(self, line: str) -> Reading | None:
        if header := _EPOCH_HEADER.match(line):
            self._epoch, self._keras_total = int(header[1]), None
            return None
        if "[" in line and (bar := _BAR.match(line, 0, _BAR_LIES_WITHIN)):
            return self._read_bar(bar)
        if is_closing_average(line) or _WANDB_SUMMARY.search(line):
            return None
        if "•" in line and (bar := _RICH_BAR.search(line)):
            return _read_rich_bar(bar)
        line = _ODD_NON_FINITE.sub(lambda odd: odd[1].lower().replace("ind", "nan"), line)
        keras = _KERAS.match(line)
        # A bar of another length with no header before it is model.evaluate().
        evaluating = bool(keras and self._keras_total not in (None, "Unknown", keras[2]))
        reading = _read_pairs(line, evaluating)
        if keras and not evaluating:
            self._keras_total, reading.redrawn, reading.is_running_mean = keras[2], True, True
            reading.counter, reading.total = int(keras[1]), int(keras[2]) if keras[2].isdigit() else None
        elif reading.counter is None and "[" in line and (brackets := _BRACKETS.search(line)):
            _count_from(brackets, line, reading)
        if not evaluating and StepSeries.STEP_MS not in reading.values and (pace := _PER_STEP.search(line)):
            reading.values[StepSeries.STEP_MS] = float(pace[1] or pace[3]) * {"s": 1000, "us": 0.001}.get(
                pace[2], 1
            )
        if _NANOGPT_ESTIMATE.search(line):
            reading.take_as_average(reading.values.pop(StepSeries.LOSS, None))
        if "{" in line:
            _read_trainers_progress(line, reading)
        reading.awaits_count = reading.counter is None and _HUGGING_FACE.search(ends_of(line)) is not None
        if reading.epoch is None:
            reading.epoch = self._epoch
        return reading

    def _read_bar(self, bar: re.Match[str]) -> Reading | None:
        label, (inside, _, after) = bar["label"], bar.string[bar.end() :].partition("]")
        count, total, rate = int(bar["at"] or bar["count"]), int(bar["of"] or 0), _RATE.search(inside)
        step_ms = None
        if rate and rate[1].count(".") < 2 and rate[1] != "." and (value := float(rate[1])):
            step_ms = value * 1000 if rate[2].startswith("s/") else 1000 / value
        if not label:
            self.bar = Bar(count, total, step_ms)
        if "loss" in after.lower():
            return self._read(after.replace("[", " "))
        reading = _read_pairs(f"{label} | {inside}", _VALIDATING.search(f"{label}:") is not None)
        reading.counter, reading.total, reading.redrawn = count, total or None, True
        if StepSeries.LOSS not in reading.values and reading.weak_loss is None:
            is_training = reading.has_metric and not _VALIDATING.search(f"{label}:")
            return reading if is_training else None
        # Lightning's count may include validation batches, so its rate is not a step's.
        if step_ms and "v_num" not in inside:
            reading.values[StepSeries.STEP_MS] = step_ms
        return reading


def _read_rich_bar(bar: re.Match[str]) -> Reading:
    """Lightning's other bar. In a file only its last drawing is left, so it counts the epochs before too."""
    epoch, last_epoch, at = int(bar[1]), int(bar[2] or -1), int(bar[3])
    reading = _read_pairs(bar.string[bar.end() :], False)
    reading.counter, reading.redrawn = at, True
    if not bar[4].isdigit() or (max(epoch, last_epoch) + 1) * int(bar[4]) >= 2**53:
        reading.epoch = epoch
        return reading
    reading.counter += epoch * int(bar[4])
    if last_epoch >= 0:
        reading.total, reading.is_the_jobs_total = (last_epoch + 1) * int(bar[4]), True
    return reading


def _read_trainers_progress(line: str, reading: Reading) -> None:
    """Takes the total and the time so far, as Trainer, LLaMA-Factory and ms-swift put them in a dict."""
    if total := _JOBS_TOTAL.search(line):
        reading.total, reading.is_the_jobs_total = int(total[1] or total[2]), True
    if elapsed := _ELAPSED.search(line):
        reading.elapsed_s = _seconds(elapsed[1])
    elif runtime := _RUNTIME.search(line):
        reading.elapsed_s = float(runtime[1])


def _seconds(duration: str) -> float:
    """The seconds in "1 day, 2:03:04" or "1d 2h 3m 4s"."""
    duration = re.sub(r"(\d+):(\d+):(\d+)", r"\1h \2m \3s", duration)
    units = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
    return sum(float(count) * units[unit] for count, unit in re.findall(r"(\d+\.?\d*) ?([dhms])", duration))


def _read_pairs(line: str, validation: bool) -> Reading:
    label = _VALIDATING.search(line) or _SPLIT.search(line)
    if label and (label.re is _SPLIT or not _A_RESULT.search(line, 0, label.start())):
        validation = True
    fields: list[tuple[Meaning, float, str]] = []
    total, decimal_comma = None, "," in line and not re.search(r"\d\.\d", line)
    for pair in _PAIR.finditer(line):
        means = meaning(pair["key"])
        if means.role == "other" and _A_LABELS_COUNT.match(line, pair.start()):
            continue
        # With only a space after it, any word could be a key.
        if pair["separator"].strip() or means.role in _PLAIN_ROLES:
            # In a validation pass the running mean, in brackets, ends as the result.
            text = pair["mean"] if validation and pair["mean"] else pair["number"]
            value = number(text, decimal_comma=decimal_comma and is_loss(means.name or ""))
            if means.name is StepSeries.LR and _ROUNDED_TO_ZERO.fullmatch(text):
                continue
            if means.role == "metric" and pair["total"] and (out_of := int(pair["total"])):
                value *= (100 if "%" in line[pair.end() : pair.end() + 12] else 1) / out_of
            if validation or (label and pair.start("number") > label.start()):
                means = in_validation(means, label[1] if label else "val")
            elif means.role == "metric":
                means = _beside_a_loss(means, [earlier for earlier, _, _ in fields])
            fields.append((means, value, (pair["unit"] or pair["key_unit"] or "").lower()))
            total = int(pair["total"]) if means.role == "counter" and pair["total"] else total
    reading = from_fields(fields, validation=validation)
    reading.total = total
    if validation and StepSeries.LOSS not in reading.values and " at " not in line:
        reading.counter = None  # It counts validation batches.
    return reading


def _beside_a_loss(metric: Meaning, earlier: list[Meaning]) -> Meaning:
    """In "val loss 0.6, acc 0.7", the accuracy is the validation's too."""
    losses = [means for means in earlier if means.role in ("loss", "average", "val_loss")]
    if not losses or losses[-1].role != "val_loss":
        return metric
    if len(losses) > 1 and all(means.name != metric.name for means in earlier):
        return metric
    return in_validation(metric, "test" if losses[-1].is_test else "val")


def _count_from(brackets: re.Match[str], line: str, reading: Reading) -> None:
    """Takes the epoch and the counter from [5][8/21], Train: 5 [8/21 (38%)], or the tutorials' [5, 2000]."""
    epoch, at, total, second = brackets.groups()
    # torch's examples count samples, and go backwards at a short last batch.
    if "Train Epoch:" in line or (
        StepSeries.VAL_LOSS in reading.values and StepSeries.LOSS not in reading.values
    ):
        return
    if second:
        reading.epoch, reading.counter = int(at), int(second)
    elif not re.search(r"epoch:? ?$", line[: brackets.start()], re.IGNORECASE) or epoch:
        reading.counter, reading.total = int(at), int(total)
        reading.epoch = int(epoch) if epoch else reading.epoch

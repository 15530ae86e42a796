"""Presets and settings."""

import codecs

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gputui.config import presets
from gputui.config.resolve import editable, parse_only, parse_speedups, resolve, value_of
from gputui.config.values import format_value
from gputui.errors import UsageError
from gputui.hardware import host

GOOD = "workload: gpt\nsteps: 010\nparams:\n  lr: 3E-4\n  batch_size: 1_024\nchecks: {matches_cpu: no}\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="mine.yaml", **changes):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return resolve(presets.load(str(tmp_path / name)), changes)

    return read


@pytest.mark.parametrize("name", presets.available())
def test_a_built_in_preset_resolves_and_its_values_can_be_typed_back(name):
    preset = presets.load(name)
    config = resolve(preset)
    typed = {key: format_value(value_of(config, key)) for key in editable(preset)}
    assert resolve(preset, typed).for_device("cuda") == config.for_device("cuda")


@pytest.mark.parametrize(
    "content",
    [
        GOOD.encode(),
        codecs.BOM_UTF8 + GOOD.encode(),
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.encode("utf-16"),
        codecs.BOM_UTF16_BE + GOOD.encode("utf-16-be"),
        f"---\n# a comment\n{GOOD}---\n".encode(),
        GOOD.replace("3E-4", "'.0003'").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    config = read(content, "mine.yml")
    assert (config.steps, config.params["lr"], config.params["batch_size"]) == (10, 3e-4, 1024)
    assert config.checks.matches_cpu is False


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("workload: gpt\nstep: 5", r"line 2: .*'step'. Did you mean 'steps'"),
        ("workload: gtp", r"line 1: .*Did you mean 'gpt'"),
        ("workload: gpt\nparams:\n  batchsize: 4", r"line 3: .*Did you mean 'batch_size'"),
        ("workload: gpt\non_cpu:\n  params: {lr: fast}", r"line 3: lr must be a number, not 'fast'"),
        ("workload: gpt\nparams:\n  lr: 0,001", "Use a point for decimals"),
        ("workload: gpt\nparams: {lr: nan}", "lr must be a number"),
        ("workload: gpt\nparams: {lr: [1, 2]}", "lr takes a single value"),
        ("workload: gpt\nsteps: 0", "steps must be at least 1"),
        ("workload: gpt\nsteps: 2.5", "must be a whole number"),
        ("workload: gpt\nsteps: 5\nsteps: 6", r"line 3: 'steps' is given twice"),
        ("workload: gpt\nparams:\n\tlr: 1", r"line 3: .*tab"),
        ("workload: gpt\nparams: {width: 100, heads: 3}", r"width 100 is not a multiple of heads \(3\)"),
        ("workload: gpt\nchecks: {max_loss_ration: 1}", "Did you mean 'checks.max_loss_ratio'"),
        ("workload: gpt\nchecks: {max_loss_ratio: }", "must be a number"),
        ("workload: gpt\nchecks: {max_loss_ratio: 50}", "0.5 means 50%"),
        ("workload:\xa0gpt\nsteps: 5", "line 1: there is a non-breaking space"),
        ("workload: gone.py:build", "cannot read"),
        ("extends: hrm-baseline\nparams: {heads: 7}", "not a multiple of heads"),
        ("extends: ddp-mlp\nnproc: 100000", "ranks at most"),
        ("extends: gpt2-inference\nnproc: 2", "no setting 'nproc'"),
        ("steps: 5", "needs 'workload'"),
        ("extends: mine.yaml", "extends this preset in turn"),
        ("", "has 0"),
        ("- a", "key: value"),
        ("a: " + "[" * 5000, "nested more than"),
        ("a: &a [*a]", "levels"),
        (
            "a: &a [x,x,x,x,x,x,x,x,x]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=True)),
            "values",
        ),
        ("#" * 70_000, "at most"),
        (b"description: caf\xe9", "line 1: not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_preset_names_the_file_and_the_cause(read, content, message):
    with pytest.raises(UsageError, match=message) as raised:
        read(content)
    assert "mine.yaml" in str(raised.value)


def test_what_the_user_sets_beats_the_cpu_settings(read):
    on_cpu = read("extends: qwen-smoke\nsteps: 7", lr="2e-5").for_device("cpu")
    assert (on_cpu.steps, on_cpu.params["lr"], on_cpu.params["dtype"]) == (7, 2e-5, "fp32")


def test_a_users_preset_can_extend_the_built_in_one_that_it_hides(home):
    (home / "presets").mkdir(parents=True)
    (home / "presets" / "tiny-gpt.yaml").write_text("extends: tiny-gpt\nsteps: 9")
    config = resolve(presets.load("tiny-gpt"))
    assert (config.workload, config.steps) == ("gpt", 9)


WORDS = ["workload: gpt", "extends: tiny-gpt", "params:", "checks:", "on_cpu:", "steps:", "lr:", "command:"]
WORDS += [
    "\n",
    "\n  ",
    " ",
    "{",
    "}",
    "[",
    "]",
    "&a",
    "*a",
    "<<:",
    "!!",
    "?",
    "-",
    "1e999",
    "'",
    '"\\',
    "~",
    "\0",
]


@settings(derandomize=True, max_examples=400, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=14).map("".join) | st.binary(max_size=30)
)
def test_any_file_gives_a_config_or_a_message_that_names_it(read, content):
    try:
        assert read(content).preset == "mine"
    except UsageError as error:
        assert "mine.yaml" in str(error)


def test_too_little_ram_is_said_before_starting(read):
    assert "needs about 100000 GB" in host.ram_warning(
        read("extends: tiny-gpt\non_cpu: {ram_gb: 1e5}").cpu_ram_gb
    )
    assert host.ram_warning(read("extends: tiny-gpt\non_cpu: {ram_gb: 0.01}").cpu_ram_gb) is None


@pytest.mark.parametrize(
    ("typed", "stored"),
    [("auto", ["auto"]), ("bf16, auto,bf16", ["auto", "bf16"]), ("replay,workers", ["workers", "replay"])],
)
def test_speedups_are_stored_once_each_with_auto_first(typed, stored):
    assert parse_speedups(typed) == stored


def test_a_misspelt_auto_is_corrected_and_tune_does_not_take_it():
    with pytest.raises(UsageError, match=r"no speed-up 'atuo'.*auto"):
        parse_speedups("atuo")
    with pytest.raises(UsageError, match="gputui run --speedups auto"):
        parse_only("workers,auto")

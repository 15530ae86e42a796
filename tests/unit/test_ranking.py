"""Which run is best, and how a comparison says what differs."""

import json
import math
from unittest import mock

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from gputui.analysis.compare import goals
from gputui.analysis.compare.command_lines import differing_flags
from gputui.analysis.compare.comparison import Group, compare, verdicts_of
from gputui.analysis.compare.goals import Goal
from gputui.analysis.judge import judge
from gputui.cli.commands.runs import runs
from gputui.errors import UsageError
from gputui.report.export.markdown import comparison_text
from gputui.report.panels.overlays import overlays
from gputui.report.panels.panel import View
from gputui.report.text.lines import unstyled
from gputui.report.views.comparison import as_lines
from gputui.runs import store
from gputui.runs.groups import groups_of
from gputui.runs.run import Run
from support.recordings import command, recording, steps, written

CRASH = {"type": "failure", "kind": "exception", "message": "boom"}


def run_of(*records, words=(), loss=(3.0, 2.0, 1.0), **series):
    return written(command(*words), steps(loss=list(loss), step_ms=[5.0] * len(loss), **series), *records)


def group(label, *records, **series):
    return Group(label, [judge(run_of(*records, **series))])


def crashed(label, **series):
    run = run_of(CRASH, **series)
    run.nodes[0].exit = replace(run.nodes[0].exit, code=1)
    return Group(label, [judge(run)])


def ranked(groups, by):
    return compare(groups, by=goals.resolve(goals.parse(by), verdicts_of(groups))).as_document()


def text_of(comparison, cells=80):
    return [unstyled(line) for line in as_lines(comparison, cells, View(color=False))]


def test_the_best_value_counts_and_not_the_last():
    groups = [group("steady", val_loss=[2.0, 1.5, 1.4]), group("overfit", val_loss=[2.0, 1.0, 3.0])]
    document = ranked(groups, "val_loss")
    assert (document["by"], document["best"]) == ("val_loss", "overfit")
    assert [one["by_value"] for one in document["groups"]] == [1.4, 1.0]
    assert [one["by_value"] for one in ranked(groups, "val_loss:max")["groups"]] == [2.0, 3.0]


def test_the_loss_ranks_by_its_smoothed_end():
    lucky, better = group("lucky", loss=[2.0] * 99 + [0.1]), group("better", loss=[2.0] * 50 + [1.0] * 50)
    assert ranked([lucky, better], "loss")["best"] == "better"


def test_the_validation_loss_is_shown_unasked_and_adds_no_ranking_to_the_json():
    comparison = compare([group("a", val_loss=[2.0, 1.5, 1.4]), group("b", val_loss=[2.0, 1.0, 3.0])])
    assert "1.000 best" in text_of(comparison)[2] and max(map(len, text_of(comparison))) <= 80
    assert "b is best" in comparison_text(comparison)
    document = comparison.as_document()
    assert "best" not in document and [one["val_loss"] for one in document["groups"]] == [1.4, 1.0]


def test_unasked_no_winner_is_named_among_different_scripts():
    groups = [group(name, words=["python", name], val_loss=[2.0, 1.5, 1.4]) for name in ("a.py", "b.py")]
    assert "best" not in "\n".join(text_of(compare(groups)))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("eval_loss", "val_loss"),
        ("Validation Loss", "val_loss"),
        ("Loss/valid", "val_loss"),
        ("valloss", "val_loss"),
        ("train/loss", "loss"),
        ("val_acc:max", "Accuracy/eval"),
        ("reward:MAX", "rollout/ep_rew_mean"),
        ("f1:macro", "f1:macro"),
        ("step_time", "median_step_ms"),
        ("损失率", "损失率"),
    ],
)
def test_names_may_be_spelt_loosely(typed, name):
    names = ("val_loss", "Accuracy/eval", "rollout/ep_rew_mean", "f1:macro", "损失率")
    verdicts = group("a", **{one: [float(n), 9.0, 7.0] for n, one in enumerate(names)}).verdicts
    assert goals.resolve(goals.parse(typed), verdicts).name == name


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("bleu", "Choose from: val_loss, loss, train_acc, val_acc, "),
        ("acc", "any of: train_acc, val_acc"),
        ("val", "Choose from"),
        ("?", "Choose from"),
        (":max", "takes the name"),
    ],
)
def test_a_name_is_never_guessed(typed, said):
    verdicts = group(
        "a", val_loss=[3.0, 2.0, 1.5], train_acc=[0.1, 0.2, 0.9], val_acc=[0.1, 0.3, 0.4]
    ).verdicts
    with pytest.raises(UsageError, match=said):
        goals.resolve(goals.parse(typed), verdicts)


def test_runs_may_spell_a_metric_differently_or_lack_it():
    groups = [group("a", val_acc=[0.1, 0.2, 0.3]), group("b", eval_accuracy=[0.1, 0.6, 0.5]), group("c")]
    document = ranked(groups, "acc:max")
    assert [one["by_value"] for one in document["groups"]] == [0.3, 0.6, None] and document["best"] == "b"
    assert "Not ranked, for lack of val_acc: c." in document["notes"]
    assert any("--by val_acc:max" in note for note in ranked(groups, "acc")["notes"])


def test_a_run_that_died_is_not_best():
    good = [2.0, 0.5, 0.6]
    dead = [crashed("crash", val_loss=good), group("nan", loss=[3.0, 2.0, math.nan], val_loss=good)]
    document = ranked([*dead, group("sound", val_loss=[2.0, 1.5, 1.4])], "val_loss")
    assert document["best"] == "sound"
    assert "crash reached 0.5000, but is not best: it crashed." in document["notes"]
    assert "nan reached 0.5000, but is not best: it had a NaN or inf." in document["notes"]
    assert ranked(dead, "val_loss")["best"] is None


def test_repeats_count_by_the_median_of_those_that_lived():
    def repeats(label, *values):
        return Group(label, verdicts_of([group(label, val_loss=[9.0, 9.0, value]) for value in values]))

    first, second = repeats("a", 1.0, 2.0, 5.0), repeats("b", 2.5, 3.0, 3.5)
    second.verdicts.extend(crashed("b", val_loss=[0.1] * 3).verdicts)
    document = ranked([first, second], "val_loss")
    assert [one["by_value"] for one in document["groups"]] == [2.0, 3.0]
    assert any("overlap" in note for note in document["notes"])


def test_the_ranked_metric_is_overlaid_first():
    both = [run_of(val_acc=[0.1, 0.2, 0.3]), run_of(eval_accuracy=[0.1, 0.6, 0.5])]
    panels = overlays(both, View(), by_time=False, goal=Goal("val_acc", True))
    assert [panel.name for panel in panels] == ["val_acc", "Loss", "Step time", "RAM"]
    assert [curve.y.max() for curve in panels[0].chart.curves] == [0.3, 0.6]


@pytest.mark.parametrize(
    ("one", "other", "flags"),
    [
        ("python t.py --lr 1 --bs 8", "python t.py --bs=8 --lr=2", {"--lr": ["1", "2"]}),
        (
            "python t.py --amp --shift -1",
            "python t.py --shift -2",
            {"--amp": ["given", None], "--shift": ["-1", "-2"]},
        ),
        ("python t.py a.yaml opt.lr=1", "python t.py b.yaml opt.lr=1", {"argument 1": ["a.yaml", "b.yaml"]}),
        (
            "torchrun --standalone t.py --dims 1 2",
            "torchrun --standalone t.py --dims 1 3",
            {"--dims": ["1 2", "1 3"]},
        ),
        ("python -m p.t c.py +seed=1", "python -m p.t c.py +seed=2", {"+seed": ["1", "2"]}),
    ],
)
def test_only_the_flags_that_differ_are_listed(one, other, flags):
    assert differing_flags([one.split(), other.split()]) == flags
    assert differing_flags([["bash", "-c", one], ["bash", "-c", other]]) == flags


def test_the_json_keeps_the_whole_commands_that_the_text_leaves_out():
    comparison = compare([group(lr, words=["python", "t.py", "--bs", "8", "--lr", lr]) for lr in "12"])
    assert "--lr  1 | 2" in text_of(comparison) and "--bs" not in "".join(text_of(comparison))
    assert comparison.as_document()["differences"]["command"][1] == "python t.py --bs 8 --lr 2"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"commit": "b" * 40}, "the commit"),
        ({"script_sha256": "b" * 64}, "the script"),
        ({"dirty": True, "changes_sha256": "b" * 64}, "the uncommitted changes"),
        ({"dirty": True}, None),
        ({"commit": None, "dirty": None, "script_sha256": None}, None),
    ],
)
def test_a_comparison_says_when_the_code_differs(changes, said):
    verdict = judge(run_of())
    first = replace(
        verdict, source=replace(verdict.source, commit="a" * 40, dirty=False, script_sha256="a" * 64)
    )
    second = replace(first, source=replace(first.source, **changes))
    for groups in ([Group("a", [first]), Group("b", [second])], [Group("a", [first, second])]):
        notes = [note for note in compare(groups).notes if "code differs" in note]
        assert [note.rpartition(", in ")[2] for note in notes] == ([f"{said}."] if said else [])


def stored(name, values):
    """A real run with a validation loss, whose verdict is from before verdicts had logged metrics."""
    folder = recording("script-healthy")
    folder.write_meta(replace(folder.meta, name=name))
    with folder.events_path(0).open("a") as file:
        file.write(json.dumps({"t": 1} | steps(val_loss=values)) + "\n")
    folder.write_verdict(judge(Run(folder)))
    document = json.loads((folder.path / "verdict.json").read_text())
    del document["metrics"]["logged"], document["source"]
    (folder.path / "verdict.json").write_text(json.dumps(document))


def test_older_runs_are_filtered_limited_and_ranked():
    for name, lowest in (("wide one", 0.7), ("wide two", 0.5), ("wide three", 0.6), ("deep", 0.1)):
        stored(name, [2.0, lowest, 1.0])

    def listed(*arguments):
        return json.loads(CliRunner().invoke(runs, ["--json", *arguments], catch_exceptions=False).stdout)

    assert len(listed()) == 4 and len(listed("--limit", "3")) == 3 and listed("nothing", "--by", "x") == []
    assert [one["name"] for one in listed("--filter", "TWO passed")] == ["wide two"]
    best = listed("wide", "--by", "eval_loss", "-n", "2")
    assert [(one["name"], one["by_value"]) for one in best] == [("wide two", 0.5), ("wide three", 0.6)]
    assert best[0]["source"]["command"] == best[0]["config"]["command"]
    with mock.patch.object(store, "scan", wraps=store.scan) as scan:
        assert ranked(groups_of("wide one", "deep"), "val_loss")["best"] == "deep"
    assert scan.call_count == 1

"""Real runs, held against references, and the card check on several cards."""

import json
from itertools import product

import pytest
from msgspec.structs import replace

from gputui.analysis.judge import judge
from gputui.analysis.metrics.reference import work_of
from gputui.config import presets
from gputui.config.resolve import resolve
from gputui.hardware import references
from gputui.report.text.lines import unstyled
from gputui.report.views import ranks
from gputui.runs.run import Run
from support.recordings import both, check_statuses, recording, records_of, replacing, rewriting


def findings(verdict):
    return {finding.kind: finding for finding in verdict.findings}


@pytest.fixture
def own_reference(monkeypatch):
    """Makes a recording the only reference."""

    def make(name):
        run = Run(recording(name))
        metrics, where = judge(run).metrics, judge(run).environment
        reference = references.Reference(
            preset=name,
            work=work_of(run),
            step_ms=None if metrics.sustained_tflops else metrics.median_step_ms,
            tflops=metrics.sustained_tflops,
            power_limit_w=700,
            torch=where.torch,
            transformers=where.transformers,
        )
        monkeypatch.setattr(references, "all_references", lambda: [reference])

    return make


def test_a_run_at_default_settings_is_given_its_share_of_the_reference(own_reference):
    own_reference("qwen-smoke")
    verdict = judge(Run(recording(edit=rewriting("step_ms", lambda step, ms: ms / 0.97))))
    assert verdict.headline.endswith("It runs at 97% of the reference for this card.")
    assert (verdict.metrics.reference_pct, verdict.findings) == (pytest.approx(97), [])


def test_a_run_far_below_it_still_passes_and_is_told_what_differs(own_reference):
    own_reference("qwen-smoke")
    slow = rewriting("step_ms", lambda step, ms: 2 * ms)
    edit = both(slow, replacing("gpu", power_limit_w=350), replacing("device", torch="2.6.0"))
    verdict = judge(Run(recording(edit=edit)))
    finding = findings(verdict)["below_reference"]
    assert (verdict.passed, "50% of the reference" in finding.what) == (True, True)
    assert "power limit is 350 W (not 700) and torch is 2.6.0 (not 2.11" in finding.why


def test_the_card_check_is_held_against_its_sustained_speed(own_reference):
    own_reference("gpu-check")
    verdict = judge(Run(recording("gpu-check", rewriting("tflops", lambda step, value: 0.7 * value))))
    assert "70% of the reference" in findings(verdict)["below_reference"].what


@pytest.mark.parametrize(
    "changes",
    [
        {"edit": replacing("device", name="NVIDIA H200 NVL")},
        {"edit": lambda record: max(record.get("step", [0])) < 40},
        {"config": lambda config: config["params"].update(dtype="fp32")},
        {"config": lambda config: config.update(profile={"kind": "nan"})},
    ],
)
def test_another_card_other_settings_or_half_a_run_get_no_guess(own_reference, changes):
    own_reference("qwen-smoke")
    verdict = judge(Run(recording(**changes)))
    assert (verdict.metrics.reference_pct, "reference" in verdict.headline) == (None, False)


def test_a_run_is_held_only_to_the_reference_of_its_own_revision(own_reference):
    def revised(record):
        if record["type"] == "facts":
            record["workload_revision"] = 2

    own_reference("qwen-smoke")
    assert judge(Run(recording())).metrics.reference_pct == pytest.approx(100)
    assert judge(Run(recording(edit=revised))).metrics.reference_pct is None


def test_every_preset_has_a_reference_on_each_measured_card_that_is_of_its_settings():
    shipped = {(one.work.card, one.preset): one for one in references.all_references()}
    assert shipped
    for card, name in product({card for card, _ in shipped}, presets.available()):
        reference, config = shipped[card, name], resolve(presets.load(name))
        params = {key: value for key, value in config.params.items() if key not in ("seed", "weights")}
        now = replace(reference.work, workload=config.workload, steps=config.steps, params=params)
        assert (now, config.nproc) == (reference.work, reference.work.nproc), "measure it again"
        assert reference.torch and reference.driver and (reference.step_ms or reference.tflops)


def cards(count, edit=lambda record: None, on=2, share=False):
    """The recorded card check, as if each of several ranks had run it. `edit` changes rank and card `on`."""
    folder = recording("gpu-check", config=lambda config: config.update(nproc=count))
    lines = []
    for rank in range(count):
        card = 0 if share else rank
        sums = {"all_reduce_mb": 256, "all_reduce_ms": 1, "all_reduce_wrong": 0, "backend": "nccl"}
        for record in [*records_of("gpu-check"), {"type": "facts", "t": 1, **sums}]:
            if record["type"] in ("gpu", "gpusample"):
                if card < rank:
                    continue
                record["index"] = card
            elif record["type"] in ("host", "hostsample", "exit"):
                if rank:
                    continue
            else:
                record["rank"] = rank
            if "uuid" in record:
                record["uuid"] += "-" * card
            if record["type"] == "device":
                record["world_size"] = count
            if rank != on or edit(record) is not False:
                lines.append(json.dumps(record) + "\n")
    folder.events_path(0).write_text("".join(lines))
    return Run(folder)


def test_healthy_cards_pass_with_a_row_each():
    run = cards(4, rewriting("tflops", lambda step, value: 0.95 * value))
    verdict = judge(run)
    assert (verdict.status, verdict.findings, len(ranks.rows(run, 76))) == ("passed", [], 5)
    assert verdict.headline.startswith("All 4 cards compute correctly")
    assert verdict.metrics.all_reduce_gb_per_s == 2 * 3 / 4 * 256
    assert verdict.metrics.sustained_tflops == verdict.metrics.cards[2].sustained_tflops
    assert [card.gpu for card in verdict.metrics.cards] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "edit", [rewriting("tflops", lambda step, value: 0.8 * value), replacing("facts", memory_gb_per_s=2300)]
)
def test_a_card_that_lags_is_named(edit):
    run = cards(4, edit)
    verdict = judge(run)
    assert findings(verdict)["lagging_card"].what.startswith("GPU 2 lags the rest")
    assert "But GPU 2 has only" in verdict.headline
    assert ["lags" in unstyled(row) for row in ranks.rows(run, 76)] == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("check", "edit", "words"),
    [
        ("products", rewriting("wrong_products", lambda step, value: int(step == 9)), "GPU 2: 1 of"),
        ("products", replacing("facts", product_error=3), "GPU 2: a product differs"),
        ("sustained", rewriting("tflops", lambda step, value: 0.3 * value), "GPU 2: "),
        ("burst", replacing("facts", burst_tflops=100), "GPU 2: 100 TFLOP/s"),
        ("ecc", replacing("gpusample", ecc_errors=1), "GPU 2: 1 uncorrected error"),
        ("pcie", replacing("gpusample", pcie_width=4), "GPU 2: the link has 4"),
        ("throttling", replacing("gpusample", clock_events=0x20), "GPU 2 was held back"),
        ("all_reduce", replacing("facts", all_reduce_wrong=5), "rank 2 got 5 wrong sums"),
    ],
)
def test_a_fault_on_any_card_fails_the_run_and_names_it(check, edit, words):
    verdict = judge(cards(4, edit))
    assert (verdict.status, check_statuses(verdict)[check]) == ("failed", "fail")
    assert words in verdict.headline


def test_without_one_ranks_all_reduce_there_is_no_pass():
    assert judge(cards(4, lambda record: "all_reduce_ms" not in record)).status == "unchecked"


def test_ranks_that_share_a_card_are_not_held_to_its_rating_or_called_several_cards():
    verdict = judge(cards(2, rewriting("tflops", lambda step, value: 0.7 * value), on=1, share=True))
    assert (verdict.status, check_statuses(verdict)["sustained"], verdict.findings) == ("passed", "skip", [])
    assert verdict.headline.startswith("The 2 ranks that share the H100")

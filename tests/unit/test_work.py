"""The rates of a script's work from its sampled steps, and the kinds in a profile."""

import pytest

from gputui import events
from gputui.analysis.metrics.work import Work
from gputui.protocol.kernels import kind_of
from gputui.protocol.series import Source
from gputui.report.views import profile as views
from gputui.runs.run import Run
from support.recordings import recording


def work_with(series, **facts):
    """That of a recorded script, if its timed steps had these values, and took 10 ms."""
    run = Run(recording("script-healthy"))
    steps = run.lead.timed_ms.x
    for name, by_place in series.items():
        numbers = [int(steps[place]) for place in by_place]
        run.lead.add_steps(
            events.Steps(t=0, step=numbers, series={name: list(by_place.values())}), Source.PROBE
        )
    run.lead.facts = run.lead.facts._replace(**facts)
    return Work(run, steps, 10), len(steps)


def test_mfu_of_a_script_is_against_the_rated_bf16_speed():
    count = work_with({})[1]
    series = {"flops_in_step": dict.fromkeys(range(count), 989e10 / 4)}
    assert work_with(series)[0].mfu_pct() == pytest.approx(25)
    unknown = work_with(series, flops_unknown="a custom kernel")[0]
    assert (unknown.flops_per_step, unknown.mfu_pct()) == (None, None)


def test_steps_that_are_sampled_more_often_do_not_weigh_more():
    count = work_with({})[1]
    dense, sparse = range(count // 2), range(count // 2, count, 2)
    tokens = dict.fromkeys(dense, 100) | dict.fromkeys(sparse, 300)
    assert work_with({"tokens_in_step": tokens})[0].tokens_per_s == pytest.approx(200 * 100, rel=0.04)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn", "products"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "convolutions"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("fmha_cutlassB_f32_aligned_64x64_k64_sm80", "attention"),
        ("void cudnn::bn_fw_tr_1C11_kernel_NCHW<float, float, int, 512, true, 1, true>", "normalization"),
        ("triton_red_fused_add_native_layer_norm_3", "normalization"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_convolution_7", "elementwise"),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "communication"),
        ("Memcpy HtoD (Pinned -> Device)", "copies"),
        ("my_own_kernel", "other"),
    ],
)
def test_a_kernel_is_known_by_its_name(name, kind):
    assert kind_of(name, kernel=True) == kind


def test_an_older_profile_is_grouped_by_its_names():
    profile = Run(recording("profiled")).lead.profiles["torch"]
    kinds = {row.kind: row.ms for row in views.kinds(profile)}
    kernels_ms = sum(row.self_device_ms for row in profile.operators if row.kernel)
    assert sum(kinds.values()) == pytest.approx(kernels_ms)
    assert {"products", "attention", "normalization", "elementwise", "optimizer"} <= set(kinds)
    assert "convolutions" not in kinds
    assert kinds["other"] < 0.1 * kernels_ms

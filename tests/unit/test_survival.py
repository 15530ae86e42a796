"""Whether a log's job outlived an error: losses that follow a death, and errors that a healthy job prints."""

import pytest

from tests.unit.test_endings import OOM, TRAINING, behind, opened, traceback

TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n3 CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***\n"


def steps(first, last):
    return "".join(f"step {step} loss {2 + 1 / step:.4f}\n" for step in range(first, last + 1))


def caught(error, function="evaluate"):
    return traceback(error).replace("<module>", function)


@pytest.mark.parametrize(
    "after",
    [
        "wandb: Run summary:\nwandb:   train/loss 0.75\nwandb:   train/global_step 5\n",
        "Saving emergency checkpoint (step 6, loss 2.41)\n",
        "val_loss: 0.81\n",
    ],
)
def test_a_loss_that_is_no_step_does_not_undo_a_death(after):
    assert opened(TRAINING + traceback(OOM) + after).cause.kind == "oom"
    assert opened(TRAINING + traceback("KeyError: 3") + after).status == "crashed"


def test_a_caught_error_that_only_a_summary_follows_is_in_doubt():
    verdict = opened(TRAINING + caught("KeyError: 3") + "val_loss: 2.4\n")
    assert (verdict.status, "KeyError: 3" in verdict.headline) == ("unchecked", True)


@pytest.mark.parametrize(
    "announced",
    [
        lambda error: "ERROR:root:Training failed\n" + caught(error),
        lambda error: "Process Process-1:\n" + caught(error, "_bootstrap"),
        lambda error: behind("[rank1]: ", traceback(error)),
    ],
    ids=["logged", "child", "rank"],
)
def test_steps_out_of_a_buffer_or_from_a_peer_do_not_undo_a_death(announced):
    assert opened(TRAINING + announced(OOM) + steps(6, 9)).cause.kind == "oom"
    assert opened(TRAINING + announced("KeyError: 3") + steps(6, 9)).status == "unchecked"
    assert opened(TRAINING + announced(OOM) + steps(3, 9)).status == "passed"


@pytest.mark.parametrize(
    ("after", "status"),
    [
        (steps(6, 8) + "Training complete\n", "crashed"),
        (steps(6, 40), "unchecked"),
        ("Resuming from last.pt\n" + steps(6, 8), "passed"),
        (steps(4, 8), "passed"),
        (steps(6, 40) + "Training complete\n", "passed"),
    ],
    ids=["grace", "long", "resumed", "went back", "finished"],
)
def test_a_job_outlives_its_time_limit_only_by_starting_again(after, status):
    assert opened(TRAINING + TIME_LIMIT + after).status == status


@pytest.mark.parametrize(
    "line",
    [
        "[rank: 0] Received SIGTERM: 15",
        "[rank: 1] Child process with PID 77 terminated with code -9.",
        "2025-01-02 03:04:05.6: F tensorflow/core/common_runtime/gpu/gpu_util.cc:303] GPU->CPU Memcpy failed",
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
        "command terminated with exit code 137",
        "trainer-1 exited with code 137",
        "Batch 6: Invalid loss, terminating training",
        "wandb: Waiting for W&B process to finish... (failed 1). Press Control-C to abort syncing.",
        "double free or corruption (!prev)",
        "OMP: Error #15: Initializing libiomp5.so, but found libomp.so already initialized.",
        "[1]    4411 killed     python fit.py",
        "make: *** [Makefile:4: train] Error 137",
        "Process finished with exit code -1073741819 (0xC0000005)",
    ],
)
def test_other_programs_words_for_a_death(line):
    assert opened(f"{TRAINING}{line}\n").status == "crashed"


@pytest.mark.parametrize(
    "text",
    [
        "Training complete\n" + caught("ConnectionError: no route") + "Retrying in 5 s\nUpload done.\n",
        "Training complete\nCould not plot\n" + traceback("ImportError: no matplotlib") + "val_loss: 2.4\n",
        "WARNING rsync exited with code 24, ignoring\n",
        "make: *** [Makefile:4: tidy] Error 1 (ignored)\n",
        caught("OSError: [Errno 16] Device or resource busy: '.nfs0001'", "_run_finalizers"),
        "Exception in thread NetStatThr:\n" + caught("BrokenPipeError: [Errno 32] Broken pipe", "run"),
        "job.sh: line 12:  4411 Terminated              nvidia-smi -l 5 > gpu.log\n",
        "Volatile uncorrectable ECC errors: 0\n",
        "2025-01-02 03:04:05.6: W tensorflow/core/kernels/data/x.cc:107] Error occurred when finalizing\n",
        "n3:41:52 [0] proxy.cc:1495 NCCL WARN [Service thread] Accept failed\n",
        "Process finished with exit code 0\n",
    ],
)
def test_an_error_that_a_healthy_job_prints_at_its_end(text):
    assert opened(TRAINING + text).status == "passed"


@pytest.mark.parametrize("before", ["", "WARNING: skipping a bad sample\n"])
@pytest.mark.parametrize("after", ["", "No checkpoint, skipping evaluation\n", "Training finished\n"])
def test_a_shells_last_words_do_not_pardon_a_traceback(before, after):
    assert opened(TRAINING + before + traceback("KeyError: 3") + after + "Done\n").status == "crashed"


def test_a_handler_that_warns_and_saves_has_not_outlived_its_error():
    assert opened(TRAINING + "WARNING step failed\n" + caught(OOM) + "Checkpoint saved\n").status == "crashed"


@pytest.mark.parametrize("after", ["Retrying in 5 s\n", "Training complete\n"])
def test_a_caught_error_after_the_last_printed_step_is_in_doubt(after):
    assert opened(TRAINING + caught(OOM) + after).status == "unchecked"


def test_the_step_that_lightning_ends_after_a_sigterm_does_not_undo_it():
    assert opened(TRAINING + "[rank: 0] Received SIGTERM: 15\n" + steps(6, 6)).cause.kind == "signal"


def test_an_interrupt_that_lightning_caught_is_a_stop():
    assert (
        opened(TRAINING + "Detected KeyboardInterrupt, attempting graceful shutdown ...\n").status
        == "stopped"
    )


@pytest.mark.parametrize("ending", ["No improvement for 3 epochs, stopping.", "Converged after 5 epochs."])
def test_a_log_may_say_in_its_own_words_that_it_stopped_on_purpose(ending):
    text = "".join(f"Epoch {epoch}/50 loss {1 / epoch:.3f}\n" for epoch in range(1, 6))
    assert (opened(text).status, opened(text + ending).status) == ("unchecked", "passed")


def test_a_log_that_ends_in_skipped_batches_does_not_pass():
    verdict = opened(TRAINING + "Bad value, skipping batch\n" * 25)
    assert (verdict.status, "25 lines" in verdict.headline) == ("unchecked", True)
    assert opened(TRAINING + "Bad value, skipping batch\n" * 25 + steps(31, 33)).status == "passed"


def test_an_error_that_may_lie_before_the_part_that_is_read_bars_a_pass():
    flood = "waiting for the other nodes to answer, please stand by\n" * 110_000
    assert opened(TRAINING + traceback(OOM) + flood).status == "unchecked"


def test_a_loss_that_drops_to_zero_at_a_stroke_fails_and_one_that_gets_there_by_degrees_does_not():
    zeros = "".join(f"step {step} loss 0.0\n" for step in range(11, 40))
    verdict = opened(steps(1, 10) + zeros)
    assert (verdict.status, "to exactly 0 at step 11" in verdict.headline) == ("failed", True)
    falling = "".join(f"step {step} loss {0.4**step:.4f}\n" for step in range(1, 11))
    assert opened(falling + zeros).status == "passed"
    assert opened("".join(f"step {step} loss 0.0001\n" for step in range(1, 11)) + zeros).status == "passed"
    assert opened("step 1 loss 0.69\n" + zeros).status == "passed"


def spikes_in(losses, counters):
    text = "".join(f"step {at} loss {loss:.3f}\n" for at, loss in zip(counters, losses, strict=True))
    return [finding.what for finding in opened(text).findings if finding.kind == "loss_spike"]


def test_a_spike_from_a_very_steady_loss_need_not_reach_the_start():
    losses = [2 + 9 * 0.7**step + 0.03 * (step % 2) for step in range(100)]
    losses[70] = 8
    assert spikes_in(losses, range(1, 101)) == ["The loss jumped from about 2.01 to 8.00 near step 71."]


def test_the_start_of_the_next_fold_is_no_spike():
    fold = [0.2 + 2 * 0.9**step + 0.005 * (step % 2) for step in range(80)]
    assert spikes_in(fold * 2, [*range(1, 81)] * 2) == []
    assert spikes_in(fold * 2, range(1, 161)) != []
    smooth = [0.5 + 3 * 0.9**step for step in range(50)]
    assert spikes_in(smooth * 2, [*range(1, 51)] * 2) == []

"""A script's own metrics and its pauses, on a real card."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import findings_of, script, verdict_of
from support.reporting import assert_shows_what_was_told

pytestmark = pytest.mark.gpu

COUNTS_ITS_WAITS = """
import warnings, lightning, torch
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

writer = SummaryWriter("board")

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch, index):
        loss = self.layer(batch).square().mean()
        self.log("size", self.layer.weight.detach().norm(), batch_size=4)
        if index == 5:
            writer.add_scalar("drawn", loss, self.global_step)
        return loss
    def validation_step(self, batch, index):
        self.log("val_loss", self.layer(batch).square().mean(), batch_size=4)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

loader = DataLoader(torch.randn(400, 4), 4)
trainer = lightning.Trainer(max_epochs=3, devices=1, logger=False, enable_progress_bar=False)
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    torch.cuda.set_sync_debug_mode("warn")
    trainer.fit(Model(), loader, loader)
    torch.cuda.set_sync_debug_mode("default")
open("waits", "w").write(str(sum("synchroniz" in str(one.message) for one in seen)))
"""


@pytest.mark.parametrize("job", ["trainer", "lightning", "by_iterations", "episodes"])
@pytest.mark.alone
def test_reporting_jobs_show_their_own_figures(job):
    verdict = verdict_of("run", *script("reporting", job, "cuda"), code=0)
    assert_shows_what_was_told(verdict)
    assert (verdict["status"], verdict["environment"]["device_kind"]) == ("passed", "cuda")
    assert not {"slowing_down", "loss_spike"} & set(findings_of(verdict))


def test_reporting_adds_no_wait_for_the_gpu():
    Path("job.py").write_text(COUNTS_ITS_WAITS)
    subprocess.run([sys.executable, "job.py"], check=True)
    bare = int(Path("waits").read_text())
    logged = verdict_of("run", "--", sys.executable, "job.py", code=0)["metrics"]["logged"]
    assert int(Path("waits").read_text()) == bare > 0
    assert (logged["size"]["min_step"], logged["val_loss"]["min_step"], len(logged)) == (300, 300, 3)


@pytest.mark.alone
def test_reporting_names_the_pauses_by_the_cards_clock():
    time_pct = verdict_of("run", *script("reporting", "pausing", "cuda"), code=0)["metrics"]["time_pct"]
    assert sum(time_pct.values()) == pytest.approx(100)
    assert time_pct["evaluation"] > time_pct["checkpoint"] > 5

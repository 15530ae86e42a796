"""The whole probe inside the test's own process. A plain file takes the place of the pipe."""

import json
import re

import torch

from gputui.analysis.judge import judge
from gputui.probe.assembly import assemble
from gputui.probe.core.recording import Recording
from gputui.probe.observers.profiling.schedule import ProfileSchedule
from gputui.probe.transport.sender import Sender
from support.recordings import command, written


class Records:
    def __init__(self, records):
        self.all = records

    def of_type(self, record_type):
        return [record for record in self.all if record["type"] == record_type]

    def series(self, name):
        """Its values, by step."""
        values = {}
        for record in self.of_type("steps"):
            column = record["series"].get(name, [None] * len(record["step"]))
            values |= {
                step: value for step, value in zip(record["step"], column, strict=True) if value is not None
            }
        return values

    @property
    def facts(self):
        return {name: value for record in self.of_type("facts") for name, value in record.items()}

    @property
    def notices(self):
        return [(record["topic"], record["text"]) for record in self.of_type("notice")]

    @property
    def mistakes(self):
        return [record["kind"] for record in self.of_type("mistake")]

    @property
    def findings(self):
        """The kinds of those that the analysis makes of these records."""
        return [finding.kind for finding in judge(written(command("python"), *self.all)).findings]

    @property
    def account(self):
        return self.of_type("account")[-1]


class WatchedProcess:
    def __init__(self, path):
        self._path = path
        path.touch()
        self.recording = Recording(ProfileSchedule)
        # A sender that it connected itself would come with handlers for the process's exit.
        self.recording._sender = Sender(str(path))
        self._hooks = assemble(self.recording)
        self.loop = self.recording.loop

    def finish(self):
        self.recording.finish()
        self.detach()
        text = re.sub(r"(?m)^\d+(?:\+(.*)\n|=)", r"\1", self._path.read_text())
        return Records([json.loads(line) for line in text.splitlines()])

    def detach(self):
        self.recording.finish()
        self._hooks.detach()
        self.loop.shut_down()


def small_model(*more_layers):
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), *more_layers, torch.nn.Linear(8, 3))


def train(model=None, steps=6, optimizer=None):
    """A healthy loop. Returns its losses, by step."""
    model = model or small_model()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    losses = {}
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = model(torch.randn(16, 4)).square().mean()
        loss.backward()
        optimizer.step()
        losses[step] = loss.item()
    return losses

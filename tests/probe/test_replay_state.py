"""What `replay` watches behind compiled code, containers and other roundabout ways to a value."""

import collections
import dataclasses
import functools
import operator
import sys
import types

import pytest
import torch
from torch import nn

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.check.footprint import Footprint
from gputui.speedups.check.state_watch import StateWatch
from support.host_graphs import bare_and_replayed
from support.in_process import train

STEPS = 16
pytestmark = pytest.mark.usefixtures("host_graphs")


def watch_on(model):
    footprint = Footprint(torch.device("cpu"))
    model(torch.ones(2))
    with footprint.following():
        model(torch.ones(2))
    assert footprint.runs_compiled_code
    return StateWatch([model], footprint)


@pytest.mark.parametrize("between", ["pass", "torch._dynamo.graph_break()"])
def test_compiled_code_is_watched_in_all_that_was_traced_and_in_nothing_else(apply, monkeypatch, between):
    def imported(folder, name, source):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(compile(source, f"{folder}/{name}.py", "exec"), vars(module))
        return module

    source = "RETRIES = SCALE = 1\ndef fetch(): return RETRIES\ndef scale(): return SCALE"
    dependency = imported("/venv/site-packages", "dependency", source)
    source = (
        "import dependency\ndef scaled(x): return x * dependency.scale() if len(x) else dependency.fetch()"
    )
    imported("/venv/site-packages", "library", source)
    source = "import torch, library\nclass Net(torch.nn.Module):\n  def forward(self, x):\n"
    script = imported("/project", "script", f"{source}    x = x + 1; {between}; return library.scaled(x)")
    apply(SpeedUp.FUSED_OPTIMIZER)
    watch = watch_on(torch.compile(script.Net(), backend="eager"))
    dependency.RETRIES = 2
    assert watch.is_complete and watch.is_unchanged()
    dependency.SCALE = 2
    assert watch.name_of_the_change() == "`SCALE`" and not watch.is_unchanged()


def test_code_that_was_compiled_before_the_speed_ups_began_cannot_be_watched(apply):
    class Early(nn.Module):
        def forward(self, x):
            return x + 1

    model = torch.compile(Early(), backend="eager")
    model(torch.ones(2))
    apply(SpeedUp.FUSED_OPTIMIZER)
    model(torch.ones(2, 2))  # This traces the same function again, but for other calls.
    assert not watch_on(model).is_complete


def test_a_compiled_model_is_replayed_again_after_a_change_has_recompiled_it(apply, replayed):
    class Scaled(nn.Linear):
        def forward(self, x):
            return activation(super().forward(x))

    def run():
        nonlocal activation
        (model := Scaled(4, 3)).compile(backend="eager")
        for activation in (torch.sin, torch.tanh):  # noqa: B007  The model reads it.
            replayed.clear()
            train(model, STEPS)
        torch.compiler.reset()
        return torch.cat([weight.flatten() for weight in model.parameters()])

    activation = None
    assert torch.allclose(*bare_and_replayed(apply, run), atol=1e-6) and replayed


class Ramped(dict):
    scale = 1

    def __getitem__(self, name):
        return self.scale * super().__getitem__(name)


@dataclasses.dataclass
class Settings:
    scale: int = 1


@pytest.mark.parametrize("way", ["a_dicts_attribute", "asdict", "attrgetter", "lru_cache"])
def test_a_value_that_is_read_by_a_roundabout_way_is_not_frozen(apply, way):
    table, settings, getter = Ramped(one=1), Settings(), operator.attrgetter("scale")
    cached = functools.lru_cache(lambda: settings.scale)
    read = {
        "a_dicts_attribute": lambda: table["one"],
        "asdict": lambda: sum(dataclasses.asdict(settings).values()),
        "attrgetter": lambda: getter(settings),
        "lru_cache": cached,
    }[way]

    class Reads(nn.Linear):
        def forward(self, x):
            return super().forward(x) * read()

    apply(SpeedUp.REPLAY)
    train(model := Reads(4, 3), STEPS)
    table.scale = settings.scale = 0
    cached.cache_clear()
    assert not model(torch.randn(16, 4)).any()


def test_a_table_that_is_emptied_between_two_backward_passes_stays_empty(apply, replayed):
    class Looks(nn.Linear):
        def forward(self, x):
            return super().forward(x) * table["scale"]

    table = collections.defaultdict(lambda: 1, scale=2)
    apply(SpeedUp.REPLAY)
    train(model := Looks(4, 3), STEPS)
    loss = model(torch.randn(16, 4)).sum()
    table.clear()
    loss.backward(retain_graph=True)
    loss.backward()
    assert replayed and not table


def test_a_table_that_makes_its_items_anew_is_watched_by_what_it_holds(apply, replayed):
    class Factories(dict):  # As transformers' table of activations.
        def __getitem__(self, name):
            return super().__getitem__(name)()

    class Looks(nn.Linear):
        def forward(self, x):
            return super().forward(x) * activations.get("scale")

    activations = Factories(gelu=nn.GELU, scale=1)
    apply(SpeedUp.REPLAY)
    train(model := Looks(4, 3), STEPS)
    activations["scale"] = 0
    assert replayed and not model(torch.randn(16, 4)).any()


def test_a_transformers_model_whose_blocks_are_compiled_is_replayed_whole(apply, replayed, monkeypatch):
    from transformers import BertConfig, BertForSequenceClassification

    compile_it = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_it(function, backend="eager"))
    apply(SpeedUp.COMPILE, SpeedUp.REPLAY)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 3}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, **sizes))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(STEPS):
        model(input_ids=torch.randint(9, (2, 5)), labels=torch.tensor([0, 1])).loss.backward()
        optimizer.step()
    assert set(replayed) == {("BertForSequenceClassification", (2, 5))}

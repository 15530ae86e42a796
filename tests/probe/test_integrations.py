"""Integrations, against stand-ins for versions of their libraries that the other tests do not have."""

import sys
from types import ModuleType

from support.in_process import train


def test_a_disabled_run_of_wandb_0_19_is_read_although_its_log_is_replaced(request, monkeypatch):
    class Run:
        pass

    def init():
        run = Run()
        wandb.log = run.log = lambda data: logged.append(data)
        return run

    wandb, wandb_init, logged = ModuleType("wandb"), ModuleType("wandb_init"), []
    wandb_init.init = init
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "wandb.sdk.wandb_init", wandb_init)
    probe = request.getfixturevalue("probe")
    run = wandb_init.init()
    train(steps=2)
    wandb.log({"accuracy": 0.5})
    run.log(data={"reward": 3})
    values = {
        name: points
        for record in probe.finish().of_type("logged")
        for name, points in record["values"].items()
    }
    assert (values, len(logged)) == ({"accuracy": [[2, 0.5]], "reward": [[2, 3]]}, 2)

"""Loops whose loss is easily got wrong, and loops that stop learning.

odd_losses.py LOOP [DEVICE]
"""

import sys

import torch
from torch import nn

device = sys.argv[2] if sys.argv[2:] else "cpu"
torch.manual_seed(0)


def learner(level):
    """A function that makes one update, with a loss that stays near a level."""
    model = nn.Linear(4, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def update(weight=1.0, scale=1.0):
        loss = level + weight * 1e-3 * model(torch.randn(8, 4, device=device)).square().mean()
        optimizer.zero_grad()
        (scale * loss).backward()
        optimizer.step()
        return loss.item()

    return update


def taking_turns(rounds, every, first, repeats):
    critic, actor, temperature = learner(1), learner(20), learner(300)
    for number in range(rounds):
        critic()
        for _ in range(repeats if number % every == first else 0):
            actor()
            temperature()


def wgan():
    taking_turns(100, every=5, first=0, repeats=1)


def wgan_with_the_critic_first():
    taking_turns(100, every=5, first=4, repeats=1)


def sac():
    taking_turns(100, every=2, first=1, repeats=2)


def accumulating_beside_another():
    model, other = nn.Linear(4, 1).to(device), learner(0.25)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(100):
        ((7 + 1e-3 * model(torch.randn(8, 4, device=device)).square().mean()) / 4).backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
        other()


def printing_only_its_validation():
    update, model = learner(3), nn.Linear(4, 1).to(device)
    for step in range(1, 101):
        update()
        if step % 20 == 0:
            with torch.no_grad():
                model.eval()(torch.randn(8, 4, device=device))
            model.train()
            print(f"epoch {step // 20} loss {100 / step:.4f}")


def scaling_its_loss():
    update = learner(3)
    for step in range(100):
        print(f"step {step} loss {update(scale=0.25 - step / 500):.4f}")


def dying():
    update = learner(1)
    for step in range(300):
        update(weight=float(step < 100))


def pausing():
    update = learner(1)
    for step in range(300):
        update(weight=float(step > 60 and step % 50 == 30))


globals()[sys.argv[1]]()

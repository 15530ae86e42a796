"""Scripts in which a second model is first trained after a few steps. The argument picks one."""

import sys

import torch

first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)


@second.register_forward_hook
def tell(model, inputs, output):
    if output.requires_grad:
        print("second:", output.dtype)


def batch():
    return torch.randn(8, 4)


def update(optimizer, output):
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()


def wgan():
    critic, generator = first, second
    for_critic, for_generator = (torch.optim.SGD(one.parameters(), 0.01) for one in (critic, generator))
    for step in range(1, 41):
        with torch.no_grad():
            fakes = generator(batch())
        update(for_critic, critic(fakes))
        if step % 5 == 0:
            update(for_generator, critic(generator(batch())))


def accumulating_by_hand():
    for step in range(1, 41):
        if step % 8:
            first(batch()).square().mean().backward()
            continue
        second(first(batch())).square().mean().backward()
        for weight in (*first.parameters(), *second.parameters()):
            weight.data -= 0.01 * weight.grad
            weight.grad = None


def idle_optimizer():
    used, _idle = (torch.optim.SGD(one.parameters(), 0.01) for one in (first, second))
    for _ in range(40):
        update(used, first(batch()))
    print("calls go to:", torch.nn.Module.__call__.__module__)


def bare_weights():
    weight, transform = torch.randn(4, 4, requires_grad=True), torch.nn.Identity()
    for _ in range(40):
        (transform(batch()) @ weight).square().mean().backward()
        weight.data -= 0.01 * weight.grad
        weight.grad = None
    print("calls go to:", torch.nn.Module.__call__.__module__)


globals()[sys.argv[1]]()

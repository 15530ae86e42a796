"""Deep Q-learning on a cart and pole, with a replay memory and a target network that follows softly."""

import math
import random
from collections import deque, namedtuple

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

BATCH_SIZE, GAMMA, TAU = 128, 0.99, 0.005
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Transition = namedtuple("Transition", "state action next_state reward")


class CartPole:
    def reset(self):
        self.state, self.age = np.random.uniform(-0.05, 0.05, 4), 0
        return self.state

    def step(self, action):
        _, speed, angle, spin = self.state
        sin, cos = math.sin(angle), math.cos(angle)
        push = ((10 if action else -10) + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        self.state = self.state + 0.02 * np.array([speed, push - 0.05 * turn * cos / 1.1, spin, turn])
        self.age += 1
        fallen = abs(self.state[0]) > 2.4 or abs(self.state[2]) > 0.21
        return self.state, 1.0, fallen, self.age >= 500


class DQN(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(4, 128), nn.Linear(128, 128), nn.Linear(128, 2)

    def forward(self, x):
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))


env, memory = CartPole(), deque(maxlen=10_000)
policy_net, target_net = DQN().to(device), DQN().to(device)
target_net.load_state_dict(policy_net.state_dict())
optimizer = torch.optim.AdamW(policy_net.parameters(), lr=3e-4, amsgrad=True)
steps_done = 0


def as_row(observation):
    return torch.tensor(observation, dtype=torch.float32, device=device).unsqueeze(0)


def select_action(state):
    global steps_done
    steps_done += 1
    if random.random() < 0.01 + 0.89 * math.exp(-steps_done / 2500):
        return torch.tensor([[random.randrange(2)]], device=device)
    with torch.no_grad():
        return policy_net(state).argmax(1).view(1, 1)


def learn():
    batch = Transition(*zip(*random.sample(memory, BATCH_SIZE), strict=True))
    goes_on = torch.tensor([state is not None for state in batch.next_state], device=device)
    next_states = torch.cat([state for state in batch.next_state if state is not None])
    values = policy_net(torch.cat(batch.state)).gather(1, torch.cat(batch.action))
    next_values = torch.zeros(BATCH_SIZE, device=device)
    with torch.no_grad():
        next_values[goes_on] = target_net(next_states).max(1).values
    loss = F.smooth_l1_loss(values, (torch.cat(batch.reward) + GAMMA * next_values).unsqueeze(1))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(policy_net.parameters(), 100)
    optimizer.step()


for episode in range(600):
    state, done = as_row(env.reset()), False
    while not done:
        action = select_action(state)
        observation, reward, fallen, out_of_time = env.step(action.item())
        next_state, done = None if fallen else as_row(observation), fallen or out_of_time
        memory.append(Transition(state, action, next_state, torch.tensor([reward], device=device)))
        state = next_state
        if len(memory) >= BATCH_SIZE:
            learn()
        target_weights = target_net.state_dict()
        for name, weight in policy_net.state_dict().items():
            target_weights[name] = TAU * weight + (1 - TAU) * target_weights[name]
        target_net.load_state_dict(target_weights)
    if episode % 10 == 0:
        print(f"episode {episode} lasted {env.age} steps")
torch.save(policy_net.state_dict(), "dqn.pt")

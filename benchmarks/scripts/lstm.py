"""A small LSTM language model, over the words of Python's own source."""

import argparse
import inspect
import typing

import torch
import torch.nn as nn

device = "cuda" if torch.cuda.is_available() else "cpu"
words = (inspect.getsource(argparse) + inspect.getsource(typing) + inspect.getsource(inspect)).split()
vocabulary = {word: index for index, word in enumerate(sorted(set(words)))}
ids = torch.tensor([vocabulary[word] for word in words])
data = ids[: len(ids) // 20 * 20].view(20, -1).t().contiguous().to(device)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(vocabulary), 200)
        self.lstm = nn.LSTM(200, 200, 2, dropout=0.2)
        self.decoder = nn.Linear(200, len(vocabulary))

    def forward(self, x, hidden):
        output, hidden = self.lstm(self.embedding(x), hidden)
        return self.decoder(output), hidden


model = LanguageModel().to(device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=5)

for epoch in range(200):
    hidden, total = None, 0
    for i in range(0, len(data) - 36, 35):
        optimizer.zero_grad()
        output, hidden = model(data[i : i + 35], hidden)
        hidden = tuple(one.detach() for one in hidden)
        loss = criterion(output.flatten(0, 1), data[i + 1 : i + 36].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / (len(data) // 35):.3f}")
torch.save(model, "lstm.pt")

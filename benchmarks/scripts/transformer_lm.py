"""The classic word language model on nn.Transformer. It clips, and updates its weights with no optimizer."""

import math
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

width, heads, hidden, layers, dropout = 200, 2, 200, 2, 0.2
bptt, lr, clip, log_interval = 35, 5.0, 0.25, 200
torch.manual_seed(1111)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
vocabulary = {}


def read_columns(path, columns):
    with open(path) as file:
        words = [word for line in file for word in line.split() + ["<eos>"]]
    ids = torch.tensor([vocabulary.setdefault(word, len(vocabulary)) for word in words])
    return ids[: len(ids) // columns * columns].view(columns, -1).t().contiguous().to(device)


def get_batch(source, i):
    length = min(bptt, len(source) - 1 - i)
    return source[i : i + length], source[i + 1 : i + 1 + length].view(-1)


class PositionalEncoding(nn.Module):
    def __init__(self, max_length=5000):
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        rates = torch.exp(torch.arange(0, width, 2) * (-math.log(10000.0) / width))
        angles = torch.arange(max_length).unsqueeze(1) * rates
        table = torch.zeros(max_length, 1, width)
        table[:, 0, 0::2], table[:, 0, 1::2] = angles.sin(), angles.cos()
        self.register_buffer("table", table)

    def forward(self, x):
        return self.dropout(x + self.table[: x.size(0)])


class TransformerModel(nn.Transformer):
    def __init__(self, words):
        super().__init__(width, heads, num_encoder_layers=layers, dim_feedforward=hidden, dropout=dropout)
        self.mask = None
        self.embedding = nn.Embedding(words, width)
        self.positions = PositionalEncoding()
        self.decoder = nn.Linear(width, words)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.uniform_(self.decoder.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, source):
        if self.mask is None or self.mask.size(0) != len(source):
            self.mask = torch.log(torch.tril(torch.ones(len(source), len(source)))).to(source.device)
        x = self.positions(self.embedding(source) * math.sqrt(width))
        return F.log_softmax(self.decoder(self.encoder(x, mask=self.mask)), dim=-1)


train_data, valid_data = read_columns("data/words/train.txt", 20), read_columns("data/words/valid.txt", 10)
model = TransformerModel(len(vocabulary)).to(device)
criterion = nn.NLLLoss()


def evaluate(source):
    model.eval()
    total = 0.0
    with torch.no_grad():
        for i in range(0, len(source) - 1, bptt):
            data, targets = get_batch(source, i)
            total += len(data) * criterion(model(data).view(-1, len(vocabulary)), targets).item()
    return total / (len(source) - 1)


def train(epoch):
    model.train()
    total, began = 0.0, time.time()
    for batch, i in enumerate(range(0, len(train_data) - 1, bptt), 1):
        data, targets = get_batch(train_data, i)
        model.zero_grad()
        loss = criterion(model(data).view(-1, len(vocabulary)), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-lr)
        total += loss.item()
        if batch % log_interval == 0:
            mean, ms = total / log_interval, (time.time() - began) * 1000 / log_interval
            print(f"| epoch {epoch} | batch {batch} | lr {lr:.2f} | ms/batch {ms:.2f} | loss {mean:.2f}")
            total, began = 0.0, time.time()


best = math.inf
for epoch in range(1, 41):
    train(epoch)
    valid_loss = evaluate(valid_data)
    print(f"| end of epoch {epoch} | valid loss {valid_loss:.2f} | valid ppl {math.exp(valid_loss):.2f}")
    if valid_loss < best:
        best = valid_loss
        torch.save(model, "model.pt")
    else:
        lr /= 4

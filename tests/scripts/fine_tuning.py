"""fine_tuning.py trainer | lightning | ddp: trains a tiny GPT-2, and saves the true figures of a step."""

import json
import sys

import gloo_group
import torch
from transformers import GPT2Config, GPT2LMHeadModel

LAYERS, WIDTH, LENGTH, ROWS = 2, 64, 32, 4
torch.manual_seed(0)
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=200, n_positions=LENGTH, n_embd=WIDTH, n_layer=LAYERS, n_head=2)
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(200, (96, LENGTH))]
loader = torch.utils.data.DataLoader(data, ROWS)


def trainer():
    from transformers import Trainer, TrainingArguments

    options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
    }
    options |= {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": 2, "max_steps": 8}
    arguments = TrainingArguments("out", gradient_checkpointing=True, **options)
    Trainer(model, arguments, train_dataset=data, eval_dataset=data[:20]).train()


def lightning():
    import lightning

    class Tuned(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.ema = model, torch.optim.swa_utils.AveragedModel(model)

        def training_step(self, batch, index):
            return self.model(**batch).loss

        def validation_step(self, batch, index):
            self.ema(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.model.parameters())

    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", "val_check_interval": 6}
    lightning.Trainer(max_steps=8, accumulate_grad_batches=2, **options).fit(Tuned(), loader, loader)


def ddp():
    gloo_group.join()
    replica, optimizer = (
        torch.nn.parallel.DistributedDataParallel(model),
        torch.optim.AdamW(model.parameters()),
    )
    for _ in range(8):
        ids = torch.randint(200, (ROWS, LENGTH)).roll(torch.distributed.get_rank())
        replica(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    del replica
    gloo_group.leave()


globals()[sys.argv[1]]()
parameters, tokens = model.num_parameters(), 2 * ROWS * LENGTH
flops = (6 * (parameters - LENGTH * WIDTH) + 12 * LAYERS * WIDTH * LENGTH) * tokens
with open("truth.json", "w") as file:
    json.dump({"parameters": parameters, "samples": 2 * ROWS, "tokens": tokens, "flops": flops}, file)

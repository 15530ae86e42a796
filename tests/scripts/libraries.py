"""libraries.py trainer|lightning [nan]: a plain job with evaluations, accumulation and clipping."""

import sys

import torch

library, has_a_nan = sys.argv[1], "nan" in sys.argv
torch.manual_seed(0)


def with_trainer():
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=50, **sizes))
    mask = torch.tensor([1] * 6 + [0] * 2)
    tokens = torch.randint(50, (96, 8))
    rows = [{"input_ids": ids, "attention_mask": mask, "labels": ids[0] % 2} for ids in tokens]
    if has_a_nan:
        model.bert.encoder.layer[1].output.LayerNorm.eps = -10.0
    arguments = TrainingArguments(
        "out",
        num_train_epochs=4,
        gradient_accumulation_steps=2,
        warmup_steps=5,
        eval_strategy="epoch",
        save_strategy="no",
        logging_steps=2,
        report_to=[],
    )
    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:16]).train()


def with_lightning():
    import lightning
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            norm = nn.LayerNorm(16, eps=-10.0 if has_a_nan else 1e-5)
            self.net = nn.Sequential(nn.Linear(8, 16), norm, nn.Dropout(0.1), nn.Linear(16, 3))

        def training_step(self, batch, index):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("val_loss", self.training_step(batch, index))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    x = torch.randn(96, 8)
    rows = TensorDataset(x, x[:, :3].argmax(1))
    trainer = lightning.Trainer(
        max_epochs=4,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        precision="16-mixed" if torch.cuda.is_available() else None,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(), DataLoader(rows, 8, shuffle=True), DataLoader(rows, 48))


with_trainer() if library == "trainer" else with_lightning()

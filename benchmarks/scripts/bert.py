"""Trainer's defaults on BERT-base, with random weights. A text's label shows in the words that it uses."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


class Reviews(torch.utils.data.Dataset):
    def __init__(self, size):
        topics = torch.randint(2, (size,))
        self.ids = torch.randint(1000, 1400, (size, 128)) + 100 * topics[:, None]
        self.labels = torch.where(torch.rand(size) < 0.1, 1 - topics, topics)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        mask = torch.ones(128, dtype=torch.long)
        return {"input_ids": self.ids[index], "attention_mask": mask, "labels": self.labels[index]}


model = BertForSequenceClassification(BertConfig(num_labels=2))
args = TrainingArguments(output_dir="results", per_device_train_batch_size=32, report_to="none")
trainer = Trainer(model=model, args=args, train_dataset=Reviews(50_000))
trainer.train()
trainer.save_model("bert-reviews")

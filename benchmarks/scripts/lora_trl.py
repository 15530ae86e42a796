"""TRL's SFTTrainer with its defaults, and LoRA, on Qwen2.5-0.5B. The weights are random."""

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

model_name = "data/qwen"
set_seed(42)

tokenizer = AutoTokenizer.from_pretrained(model_name)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_name), dtype=torch.bfloat16)

trainer = SFTTrainer(
    model=model,
    args=SFTConfig(output_dir="qwen-sft", use_cpu=not torch.cuda.is_available()),
    train_dataset=load_dataset("json", data_files="data/chats.jsonl", split="train"),
    processing_class=tokenizer,
    peft_config=LoraConfig(
        r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"
    ),
)
trainer.train()
trainer.save_model()

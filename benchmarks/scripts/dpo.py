"""TRL's DPOTrainer with LoRA on Qwen2.5-0.5B, which is its own reference with the adapter off."""

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import DPOConfig, DPOTrainer

model_name = "data/qwen"
set_seed(42)

tokenizer = AutoTokenizer.from_pretrained(model_name)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_name), dtype=torch.bfloat16)

args = DPOConfig(
    output_dir="qwen-dpo",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=5e-6,
    beta=0.1,
    use_cpu=not torch.cuda.is_available(),
)
trainer = DPOTrainer(
    model=model,
    args=args,
    train_dataset=load_dataset("json", data_files="data/preferences.jsonl", split="train"),
    processing_class=tokenizer,
    peft_config=LoraConfig(
        r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"
    ),
)
trainer.train()
trainer.save_model()

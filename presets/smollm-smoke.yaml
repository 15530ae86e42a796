description: The same fine-tuning check on SmolLM2-135M, a download of 270 MB.
extends: qwen-smoke
# At 1e-5 in bf16 nearly every update of this model's large weights rounds away.
params: {model: HuggingFaceTB/SmolLM2-135M-Instruct, lr: 1e-4}
on_cpu: {ram_gb: 4}

description: Train a small GPT on Python's own source. Nothing to download, and done in seconds.
workload: gpt
steps: 2000
params: {batch_size: 32, lr: 1e-3, dtype: bf16, seq_len: 256, layers: 4, width: 256, heads: 4}
checks: {max_loss_ratio: 0.6}
on_cpu:
  steps: 250
  params: {batch_size: 16, lr: 3e-3, dtype: fp32, seq_len: 64, layers: 2, width: 96}

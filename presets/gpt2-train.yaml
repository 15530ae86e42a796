description: Train the 124M GPT-2 shape, compiled, and report tokens/s and MFU. It needs 20 GB of VRAM.
workload: gpt
steps: 100
params:
  {batch_size: 32, seq_len: 1024, layers: 12, width: 768, heads: 12, vocab_size: 50304, lr: 3e-4, engine: compile}
# A CPU pass over a whole batch would take minutes.
checks: {max_loss_ratio: 0.5, matches_cpu: false}
on_cpu:
  steps: 15
  ram_gb: 4
  params: {batch_size: 2, seq_len: 128, dtype: fp32, engine: eager}

description: Fine-tune Qwen2.5-0.5B on one example, with a loss of three channels, and check that training works.
workload: composed-loss
steps: 50
params: {model: Qwen/Qwen2.5-0.5B-Instruct, weights: auto, dtype: bf16, lr: 1e-5, engine: auto}
checks: {max_loss_ratio: 0.5, max_peak_mem_gb: 8}
on_cpu:
  steps: 10
  ram_gb: 10
  params: {dtype: fp32, lr: 1e-4}

description: Latency, throughput and memory of Phi-2 on 2,000 tokens, and how fast it generates.
workload: inference
steps: 500
params: {model: microsoft/phi-2, dtype: fp16, batch_size: 1, seq_len: 2000, new_tokens: 32}
on_cpu:
  steps: 6
  ram_gb: 7
  params: {dtype: bf16, seq_len: 32, new_tokens: 4}

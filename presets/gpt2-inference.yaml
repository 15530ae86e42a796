description: Latency, throughput and memory of the pretrained GPT-2, or of any causal model that you name.
workload: inference
steps: 500
params: {model: openai-community/gpt2, dtype: fp16, batch_size: 8, seq_len: 960, new_tokens: 32}
on_cpu:
  steps: 12
  params: {dtype: fp32, batch_size: 1, seq_len: 128, new_tokens: 8}

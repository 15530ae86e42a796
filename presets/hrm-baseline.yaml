description: Train a Hierarchical Reasoning Model of 103M parameters on one fixed batch.
workload: hrm
steps: 100
checks: {max_loss_ratio: 0.5}
on_cpu:
  steps: 40
  params: {width: 128, batch_size: 4, seq_len: 32, dtype: fp32, lr: 1e-3}

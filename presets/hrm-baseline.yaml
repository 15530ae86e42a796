description: Train a Hierarchical Reasoning Model of 103M parameters on one fixed batch.
workload: hrm
# The loss rests at ln 32 for over a hundred steps before the model starts to memorize.
steps: 500
checks: {max_loss_ratio: 0.5}
on_cpu:
  steps: 100
  params: {width: 128, batch_size: 4, seq_len: 32, dtype: fp32, lr: 3e-4}

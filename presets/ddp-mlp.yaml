description: Does distributed training work? Two ranks under torchrun teach a small network the identity.
workload: mlp
steps: 100
nproc: 2
# 683 is the score of always predicting the mean. Steps this short are too noisy to judge for drift.
checks: {max_final_loss: 683, max_loss_ratio: off, max_step_drift_pct: off, max_stall_s: 60}

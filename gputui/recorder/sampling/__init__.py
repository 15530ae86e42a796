"""Background sampling of the GPUs, and of the job's CPU and RAM use."""

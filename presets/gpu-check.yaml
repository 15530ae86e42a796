description: Is this card healthy, and as fast as its kind? Half a minute of matrix products and copies.
workload: card
steps: 100
on_cpu:
  steps: 10
  params: {size: 512, copy_mb: 100, round_s: 0.1}

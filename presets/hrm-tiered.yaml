description: The same model, with waiting activations parked in host memory. It trades time for VRAM.
extends: hrm-baseline
params: {tiered: true}

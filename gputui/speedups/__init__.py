"""The speed-ups, and the code that applies them to a script from outside. It needs no probe."""

NO_GPU = "it does not train on an NVIDIA GPU"
STATIC_GRAPH = "DDP's static_graph counts on the backward passes of its checkpoints"

"""CUDA graphs, for the presets' engines and for the speed-up `replay`."""

"""The speed-ups for DataLoaders. `loaders.py` meets them, and is the only way in."""

"""The figures of a verdict. table.py declares each one, and measure.py computes them."""

"""The figures of a verdict. table.py declares each one, and measurer.py has the calculations."""

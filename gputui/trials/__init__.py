"""Series of runs, each in a fresh process: sweeps and the search for the largest batch."""

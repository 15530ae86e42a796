"""Series of trials, each in a fresh process: `sweep`, `fit` and `tune`."""

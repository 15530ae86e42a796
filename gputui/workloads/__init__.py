"""One file per workload. Each has a `build(params, context)`."""

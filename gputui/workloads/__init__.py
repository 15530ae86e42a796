"""The presets' workloads, each a file with a `build(params, context)`, and the code that they share."""

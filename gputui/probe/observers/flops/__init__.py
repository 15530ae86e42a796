"""Counts a script's FLOPs, tokens and samples. It reads shapes, and runs nothing again.

`calls` notes the calls of models, and `passes` adds up their FLOPs for each backward pass. Those come from
`autograd_graph`, from `forward_profile` for work that leaves no node, and from `compiled`. Only a few passes
are measured, and `cost_model` scales them to the rest. Whatever cannot be counted raises `Uncountable`.
"""

"""replay: a module's passes, and an optimizer's update, are captured as CUDA graphs and launched as one.

Start at `replayer`, which decides for each call of a module. `graph_maker` captures and checks a
`graphed_pass`, `pending_pass` replays it, and `padding` makes the shapes few. `update` does the optimizer.
"""

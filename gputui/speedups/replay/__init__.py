"""replay: a module's passes, and an optimizer's update, are captured as CUDA graphs and launched as one.

`replayer` decides for each call of a module, `graphed_pass` holds the graphs for one shape, and `padding`
makes the shapes few. `update` does the optimizer.
"""

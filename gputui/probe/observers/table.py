"""The observers. Each works by itself, so their order does not matter."""

from gputui.probe.core.dispatcher import Feature
from gputui.protocol.notices import Topic

_HERE = "gputui.probe.observers"

OBSERVERS = [
    Feature(f"{_HERE}.weights.watch:WeightWatch", "Watching the weights", Topic.WEIGHTS_UNSEEN),
    Feature(f"{_HERE}.job_size:JobSize", "Counting parameters and replicas"),
    Feature(f"{_HERE}.flops.counter:FlopCounter", "Counting FLOPs and tokens"),
    Feature(f"{_HERE}.precision:PrecisionWatch", "Reading the model's precision"),
    Feature(f"{_HERE}.progress:ProgressWatch", "Following epochs and the scheduler"),
    Feature(f"{_HERE}.memory:MemoryWatch", "Measuring what holds the GPU's memory"),
    Feature(f"{_HERE}.profiling.observer:ProfilerHooks", "Profiling"),
    Feature(f"{_HERE}.inspection.loss_graph:LossGraph", "The search for mistakes in the loss"),
    Feature(f"{_HERE}.inspection.gradients:StaleGradients", "The search for gradients that are not cleared"),
    Feature(f"{_HERE}.inspection.gradients:StrayWeights", "The search for weights that no optimizer holds"),
    Feature(f"{_HERE}.inspection.gradients:ScaledClipping", "The search for clipping before unscaling"),
    Feature(f"{_HERE}.inspection.eval_mode:EvalMode", "The search for training in eval mode"),
    Feature(f"{_HERE}.inspection.loader_order:LoaderOrder", "The search for repeated batches"),
    Feature(f"{_HERE}.inspection.replicas:Replicas", "Comparing the ranks"),
]

PACER = Feature("gputui.probe.trial.pacing.pacer:Pacer", "Pacing the trial")
"""Only in a trial of `tune`."""

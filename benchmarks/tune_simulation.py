"""How often the search of `tune` errs, on simulated trials whose true gains are known.

`workers` doubles the speed, the others do nothing, and none harms the loss. Each case runs with an
ample budget, and then within the default one, with the step, start and compile times of a BERT.
"""

import itertools
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from gputui.protocol.speedups import DEFAULT_BUDGET_MINUTES, SpeedUp
from support.simulation import Script, outcomes, plateau_losses, product, rough_losses, smooth_losses, tune

SEARCHES = 500
CONDITIONS = {
    "ample budget": (3600, {}),
    "default budget": (
        60 * DEFAULT_BUDGET_MINUTES,
        {"step_ms": 69, "start_s": 15, "compile_s": 65, "width": 8},
    ),
}

for condition, noise, losses in itertools.product(
    CONDITIONS, (0.01, 0.05, 0.15), (smooth_losses, rough_losses, plateau_losses)
):
    budget_s, times = CONDITIONS[condition]
    seen: Counter[tuple[str, str]] = Counter()
    any_blamed = 0
    for seed in range(SEARCHES):
        script = Script(" ".join(SpeedUp), product(workers=2), noise, losses, **times)
        found = outcomes(tune(script, seed, budget_s)[0])
        seen.update(found.items())
        any_blamed += "changes_results" in found.values()
    idle_kept = max(seen[name, "kept"] for name in SpeedUp if name != "workers")
    counts = {
        "workers kept": seen["workers", "kept"],
        "an idle one kept": idle_kept,
        "any blamed": any_blamed,
    }
    shares = ", ".join(f"{label} {count / SEARCHES:.1%}" for label, count in counts.items())
    print(f"{condition}, runs differ by {noise:.0%}, {losses.__name__}: {shares}", flush=True)

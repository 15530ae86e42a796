"""How often the search of `tune` errs, on simulated trials whose true gains are known.

`workers` doubles the speed, the other seven do nothing, and none harms the loss.
"""

import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from gputui.protocol.speedups import SpeedUp
from support.simulation import Script, outcomes, plateau_losses, product, rough_losses, smooth_losses, tune

SEARCHES = 500

for noise in (0.01, 0.05, 0.15):
    for losses in (smooth_losses, rough_losses, plateau_losses):
        seen: Counter[tuple[str, str]] = Counter()
        any_blamed = 0
        for seed in range(SEARCHES):
            found = outcomes(tune(Script(" ".join(SpeedUp), product(workers=2), noise, losses), seed)[0])
            seen.update(found.items())
            any_blamed += "changes_results" in found.values()
        idle_kept = max(seen[name, "kept"] for name in SpeedUp if name != "workers")
        counts = {
            "workers kept": seen["workers", "kept"],
            "an idle one kept": idle_kept,
            "any blamed": any_blamed,
        }
        shares = ", ".join(f"{label} {count / SEARCHES:.1%}" for label, count in counts.items())
        print(f"runs differ by {noise:.0%}, {losses.__name__}: {shares}")

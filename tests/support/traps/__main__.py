"""Tries seeds, or traps by name, and prints the reports of those that fail."""

import argparse
import sys

from support.traps.scene import TRAPS
from support.traps.seeds import traps_of, try_seeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0])
    parser.add_argument("--traps", help="these in place of a seed's own, with commas between, or `all`")
    parser.add_argument("--alone", action="store_true", help="tries each trap in a run of its own")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--processes", type=int, default=12)
    parser.add_argument("--verbose", action="store_true", help="also prints the reports of those that pass")
    options = parser.parse_args()
    named = options.traps and (list(TRAPS) if options.traps == "all" else options.traps.split(","))
    cases = [(seed, named or traps_of(seed)) for seed in options.seeds]
    if options.alone or options.traps == "all":
        cases = [(seed, [name]) for seed, names in cases for name in names]
    failed = replayed = 0
    for report in try_seeds(cases, options.device, processes=options.processes):
        failed, replayed = failed + bool(report.problems), replayed + bool(report.replays)
        if report.problems or options.verbose:
            print(report, flush=True)
    print(f"{failed} of {len(cases)} failed, and {replayed} replayed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

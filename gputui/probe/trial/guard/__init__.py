"""Keeping a trial from leaving a trace: in the user's files, or in a tracker.

The promise rests on `kernel/landlock.py` alone, under which no write can leave the trial's own folder and the
caches. `kernel/seccomp.py` closes Landlock's gaps. All else is there so that a script still works: its writes
are redirected to an overlay, from which Python reads them back.

The guard costs a trial 30 to 100 µs for each file that it opens, about half a second for each spawned worker,
and about 0.1 ms for each tensor that a worker sends. So the gain of `workers` errs high with tiny files or
short epochs, and low with tiny batches.
"""

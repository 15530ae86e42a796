"""paced.py MS [BATCH]: steps of that length, with no torch. Above 37 it runs out of memory; 13 crashes."""

import sys
import time

import gputui

step_ms, batch = float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1
if batch > 37:
    raise MemoryError
if batch == 13:
    raise ValueError("unlucky")
for step in range(1, 11):
    time.sleep(step_ms / 1000)
    gputui.step(1 / step)

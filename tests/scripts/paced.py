"""paced.py MS [BATCH]: steps of that length, with no torch. Above 37 it runs out of memory; 13 crashes.

The clock is scripted, so that a busy machine changes nothing. With MS as "forever", it never ends.
"""

import os
import sys
import time

from pacing import script_the_clock

import gputui

if sys.argv[1] == "forever":
    time.sleep(3600)
step_ms, batch = float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1
if batch > 37:
    raise MemoryError
if batch == 13:
    raise ValueError("unlucky")
script_the_clock()
noise = 1 + os.getpid() % 97 / 10_000  # Repeats differ a little, as real ones do.
for step in range(1, 11):
    time.sleep(noise * step_ms / 1000)
    gputui.step(1 / step)

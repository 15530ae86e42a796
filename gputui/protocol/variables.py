"""The environment variables that gputui's processes pass to each other."""

from gputui import _WATCH_VARIABLE

HOME = "GPUTUI_HOME"
"""Set by the user: the folder for runs and presets."""
COLD = "GPUTUI_COLD"
"""Set by the user: keep no warm worker."""
COMMAND = "GPUTUI_COMMAND"
"""From the viewer to the recorder: the command as JSON, with the secrets that the run folder masks."""
CONFIG = "GPUTUI_CONFIG"
"""From the viewer, through the recorder, to a worker: its Config, if the stored one is masked."""
INVOCATION = "GPUTUI_INVOCATION"
"""From the viewer to the recorder: gputui's own command line, for advice that repeats it."""
NOTIFY = "GPUTUI_NOTIFY"
"""From the viewer to the notifier: the line for --notify, which is never stored."""
NOTIFIER = "GPUTUI_NOTIFIER"
"""From the viewer to the recorder: the descriptor of its pipe to the notifier."""
WARM_WORKER = "GPUTUI_WARM"
"""From the viewer to the recorder: the descriptor of the warm worker's socket."""
EVENT = "GPUTUI_EVENT"
"""To the --notify command: end, stall or sweep."""
MESSAGE = "GPUTUI_MESSAGE"
"""To the --notify command: one line that says what has happened."""
PIPE = "GPUTUI_PIPE"
"""From the recorder to the workload: the path of the pipe."""
PROFILE = "GPUTUI_PROFILE"
"""From the recorder to the workload: the profile options as JSON."""
SPEEDUPS = "GPUTUI_SPEEDUPS"
"""From the recorder to a user's command: the names of the speed-ups, with commas between."""
TRIAL = "GPUTUI_TRIAL"
"""From the viewer, through the recorder, to a command that runs as a trial: its TrialOptions."""
WATCH = _WATCH_VARIABLE
"""From the recorder to a user's command: it turns on `gputui.log` and `gputui.step`.

The name is spelt in the package's root, since those two must import nothing outside gputui.
"""

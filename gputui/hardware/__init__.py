"""The machine: its GPUs, their rated figures and slowdowns, the host, and `gputui doctor`."""

"""The training process's end of the pipe. It imports no torch."""

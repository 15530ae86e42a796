"""For code that runs before torch or without it: a trial's guard and the profile of Python."""

from __future__ import annotations

# The guard

COMPILER_PACKAGES = ("torch._inductor.", "torch._dynamo.", "torch._functorch.")
NATIVE_FILE_OPENERS = [
    ("torch._C.PyTorchFileWriter.__init__", 1, "file_name", True),
    ("torch._C.PyTorchFileReader.__init__", 1, "file_name", False),
    ("torch._C.ScriptModule.save", 1, "filename", True),
    ("torch._C.ScriptFunction.save", 1, "filename", True),
    ("torch._C._autograd._ProfilerResult.save", 1, "path", True),
]
"""Each with the position and the name of its path, and whether it writes."""
JIT_LOADER = "torch.jit._serialization"

# The profile of Python

MODULE_CALL_SUFFIX = "_call_impl"
"""The end of the names of the functions that pass a module's call on to `forward`."""

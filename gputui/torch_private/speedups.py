"""For the speed-ups. Without one of these none is applied, and a notice says so."""

from __future__ import annotations

import torch
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

# Models

EAGER_CALL = "_call_impl"
"""The method that runs a module's hooks and its `forward`."""
ORIGINAL_MODULE = "_orig_mod"
"""The attribute under which the result of torch.compile holds the model."""
is_jit_tracing = torch._C._is_tracing

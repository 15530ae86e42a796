"""A gloo group whose threads end before Python does. Otherwise torch may hang or abort on the way out."""

import torch
import torch.distributed.nn  # Imported after the group is made, it would keep it alive in default arguments.


def join():
    torch.distributed.init_process_group("gloo")


def leave():
    """Drop each DDP replica first. One that outlives the group waits for these threads with the GIL held."""
    torch.distributed.destroy_process_group()

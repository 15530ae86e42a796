"""Tries torch for `gputui doctor`, which must not import it, and prints the result as one line of JSON."""

import json

from gputui.protocol.failures import one_line


def diagnose() -> dict[str, object]:
    try:
        import torch

        from gputui.torch_tools.device import describe
        from gputui.worker import devices
        from gputui.workloads.base import CannotRun
    except Exception as error:
        return {"problem": f"torch cannot be imported ({one_line(error)}). Install it again."}
    found: dict[str, object] = {"torch": torch.__version__, "cuda": torch.version.cuda}
    try:
        device = devices.choose("auto")
        matrix = torch.randn(256, 256)
        product = (matrix.to(device) @ matrix.to(device)).cpu()
    except CannotRun as error:
        return found | {"problem": str(error)}
    except RuntimeError as error:
        return found | {"problem": f"A small matrix product failed ({one_line(error)})."}
    if not torch.allclose(product.double(), matrix.double() @ matrix.double(), atol=0.1):
        found["problem"] = f"A small matrix product on {device} gave a wrong result."
    return found | describe(device)


if __name__ == "__main__":
    print(json.dumps(diagnose()))

"""What the card check has found on one rank. A list of runs reads these without loading numpy."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CardFigures:
    rank: int
    gpu: int | None
    """NVML's index."""
    name: str
    ranks_on_it: int
    """Ranks that share a card each get only a part of its speed."""
    burst_tflops: float | None
    sustained_tflops: float | None
    memory_gb_per_s: float | None
    to_device_gb_per_s: float | None
    to_host_gb_per_s: float | None
    wrong_products: int

    @property
    def title(self) -> str:
        return f"GPU {self.gpu}" if self.gpu is not None and self.ranks_on_it == 1 else f"rank {self.rank}"

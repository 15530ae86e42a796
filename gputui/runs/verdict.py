"""verdict.json. Its keys are a contract: add to them, rename nothing."""

from typing import Literal

from msgspec import Struct

from gputui.config.model import Config
from gputui.events import FORMAT, CauseKind

Status = Literal["passed", "unchecked", "failed", "crashed", "stopped", "running", "interrupted"]

EXIT_USAGE = 2
_EXIT_CODES: dict[Status, int] = {
    "passed": 0,
    "unchecked": 0,
    "running": 0,
    "failed": 1,
    "crashed": 3,
    "interrupted": 3,
    "stopped": 130,
}


class Cause(Struct, frozen=True):
    kind: CauseKind
    step: int | None
    message: str
    stack: str | None = None


class Check(Struct, frozen=True):
    name: str
    status: Literal["pass", "fail", "skip"]
    value: float | None = None
    limit: float | None = None
    detail: str = ""
    unit: str = ""
    pending: bool = False
    """Skipped only because the run is still going."""


class Stall(Struct, frozen=True):
    step: int
    seconds: float
    stacks: dict[int, str | None]
    """By rank. None for one that did not answer."""


class Finding(Struct, frozen=True):
    kind: str
    what: str
    why: str
    next: str
    remedy: dict[str, str] | None = None
    """Parameters of the preset that are worth an A/B sweep."""


class Metrics(Struct, frozen=True, kw_only=True):
    steps: int = 0
    timed_steps: int = 0
    initial_loss: float | None = None
    final_loss: float | None = None
    loss_decrease_pct: float | None = None
    all_grads_finite: bool | None = None
    median_step_ms: float | None = None
    mean_step_ms: float | None = None
    p95_step_ms: float | None = None
    phase_ms: dict[str, float] = {}
    throughput: float | None = None
    throughput_unit: str | None = None
    peak_mem_gb: float | None = None
    peak_ram_gb: float | None = None
    model_load_s: float | None = None
    parameters: int | None = None
    weights_changed_pct: float | None = None
    gpu_busy_pct: float | None = None
    gpu_sm_pct: float | None = None
    gpu_tensor_pct: float | None = None
    gpu_power_w: float | None = None
    duration_s: float | None = None
    mfu_pct: float | None = None
    inferences_per_s: float | None = None
    ttft_ms: float | None = None
    decode_tokens_per_s: float | None = None
    device_tier_gb: float | None = None
    host_tier_gb: float | None = None
    moved_gb: float | None = None
    burst_tflops: float | None = None
    sustained_tflops: float | None = None
    memory_gb_per_s: float | None = None
    to_device_gb_per_s: float | None = None
    to_host_gb_per_s: float | None = None
    slowest_rank: int | None = None
    energy_j: float | None = None
    energy_per_step_j: float | None = None
    energy_estimated: bool | None = None
    computation_pct: float | None = None
    profile_ms: dict[str, float] = {}


class Environment(Struct, frozen=True, kw_only=True):
    device: str | None = None
    device_kind: str | None = None
    compute_capability: str | None = None
    driver: str | None = None
    cuda: str | None = None
    torch: str | None = None
    transformers: str | None = None
    python: str | None = None
    gputui: str | None = None
    world_size: int | None = None
    host: str | None = None
    engine: str | None = None
    dtype: str | None = None
    weights: str | None = None
    backend: str | None = None


class Verdict(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    name: str
    path: str
    created: float
    status: Status
    passed: bool
    headline: str
    cause: Cause | None = None
    checks: list[Check] = []
    findings: list[Finding] = []
    notices: list[str] = []
    stalls: list[Stall] = []
    metrics: Metrics = Metrics()
    config: Config = Config()
    environment: Environment = Environment()
    command_exit_code: int | None = None
    """Of a user's command that ended by itself: 128 + N for signal N."""

    @property
    def exit_code(self) -> int:
        if self.command_exit_code:
            return self.command_exit_code
        return _EXIT_CODES[self.status]

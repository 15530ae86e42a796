"""The common ways in which a job dies: how each shows in an error or a log, and what to do about it."""

from __future__ import annotations

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from gputui.protocol.failures import CauseKind


class Depth(IntEnum):
    """How near to the root an error lies. Of several, the deepest is the cause, and of those the first."""

    HARDWARE = 0
    ROOT = 1
    ORDINARY = 2
    """It is the cause unless another came before it. An exception that has no row is of this depth."""
    SYMPTOM = 3
    """It most often follows from something else."""
    MESSENGER = 4
    """It only says that another process has failed."""


class Death(NamedTuple):
    name: str
    kind: CauseKind
    depth: Depth
    what: str
    """A phrase that names it. If it is empty, the error speaks for itself."""
    advice: str
    in_an_error: str = ""
    """A pattern for the text of an exception, or of a line that is marked as an error."""
    by_itself: str = ""
    """A pattern for a line that proves it, whatever is around it."""


_BLOCKING = "CUDA reports errors late, and CUDA_LAUNCH_BLOCKING=1 gives the true line."

# The first row that matches is taken.
DEATHS = (
    Death(
        "ecc",
        "exception",
        Depth.HARDWARE,
        "An uncorrectable ECC error in the card's memory",
        "The card is at fault, not the job. Resume on another, and have this one reset and tested.",
        r"uncorrectable (ECC|NVLink)|ECC error|ECC_?UNCORRECTABLE",
        r"Xid \([^)]*\): (48|64|94|95|140),|uncorrectable ECC error(?!s?\W+(0|none)\b)",
    ),
    Death(
        "xid",
        "exception",
        Depth.HARDWARE,
        "A fault of the card or its link",
        "The machine is at fault, not the job. Resume on another, and give the Xid from `dmesg` to its "
        "owner.",
        r"GPU is lost|peer GPU memory over nvlink or a hardware error",
        r"Xid \([^)]*\): (6[12]|74|79|119|120|154),|GPU has fallen off the bus|reason ?: ?GPU Hang",
    ),
    Death(
        "shared_memory",
        "exception",
        Depth.ROOT,
        "A lack of shared memory",
        "Enlarge /dev/shm (docker run --shm-size=16g or --ipc=host), or lower num_workers and "
        "prefetch_factor.",
        r"(out of|insufficient|unable to (open|allocate)) shared memory|killed by signal: Bus error"
        r"|(write to|mmap .* from|resize) file <\S*torch_|shared memory segment|/dev/shm.*No space",
        r"Unexpected bus error encountered in worker|NCCL WARN.*(shared memory segment|/dev/shm/nccl)",
    ),
    Death(
        "host_memory",
        "oom",
        Depth.ROOT,
        "the host's RAM, not VRAM",
        "Ask for more RAM, or lower num_workers: each worker, and each rank, may hold its own copy of the "
        "data.",
        r"(?<!OutOf)MemoryError|DefaultCPUAllocator|[Cc]an(no|')t allocate memory|std::bad_alloc"
        r"|running low on memory|Unable to allocate [\d.]+ \wiB for an array",
        r"oom[-_]kill(:| event)|invoked oom-killer|OOM[ -]?Killed|tasks? \S+: Out Of Memory"
        r"|State: OUT_OF_MEMORY|Out of memory: Kill|TERM_MEMLIMIT|PBS: job killed: [vp]*mem "
        r"|Exceeded (job|step) memory limit|^memory allocation of \d+ bytes failed"
        r"|node was low on resource: memory",
    ),
    Death(
        "card_memory",
        "oom",
        Depth.ROOT,
        "",
        "Lower the batch size and accumulate gradients, or use activation checkpointing or bf16.",
        r"(?i:out[ _]of[ _](device |host )?memory)|OutOfMemory|not enough memory"
        r"|CU(BLAS|DNN|FFT)_(STATUS_)?ALLOC_FAILED|RESOURCE_EXHAUSTED.*(?i:alloc|memory|OOM)"
        r"|OOM when allocating|cudaErrorMemoryAllocation|Failed to CUDA (calloc|malloc)"
        r"|CUDNN_STATUS_\w*ALLOCATION_FAILED"
        r"|No available memory for the cache|ResourceExhaustedError",
        r"NCCL WARN Cuda failure.*out of memory|HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    ),
    Death(
        "assertion",
        "exception",
        Depth.ROOT,
        "A device-side assert",
        "An index is out of range, most often a label of the number of classes or more, or a token id past "
        f"the embedding. {_BLOCKING}",
        r"device-side assert|cudaErrorAssert",
        r"block: \[\d+,\d+,\d+\],? thread: \[\d+,\d+,\d+\],? Assertion",
    ),
    Death(
        "illegal_access",
        "exception",
        Depth.ROOT,
        "An illegal memory access on the card",
        f"A kernel is at fault, often a custom one or one on a tensor of over 2^31 values. {_BLOCKING}",
        r"illegal (memory access|instruction was)|misaligned address|ILLEGAL_ADDRESS|cudaErrorIllegalAddress",
        r"Memory access fault by GPU|HSA_STATUS_ERROR_(MEMORY_|ILLEGAL_)",
    ),
    Death(
        "build",
        "no_gpu",
        Depth.ROOT,
        "A build that has no code for this card",
        "Install a torch, and any CUDA extension, that is built for this card. `gputui doctor` shows both.",
        r"no kernel image is available|invalid device function|Torch not compiled with CUDA"
        r"|not compatible with the current PyTorch|FlashAttention only supports",
    ),
    Death(
        "driver",
        "no_gpu",
        Depth.ROOT,
        "A driver that is missing or does not fit",
        "Check `nvidia-smi`, and that the job was given a GPU. Then update the driver, or install a torch "
        "for an older CUDA. After an update the machine needs a restart.",
        r"driver (on your system is too old|version is insufficient)|[Dd]river/library version mismatch"
        r"|Found no NVIDIA driver|No CUDA GPUs are available|no CUDA-capable device|unsupported toolchain"
        r"|unsupported display driver|forward compatibility was attempted|CUDA driver initialization failed",
        r"^Failed to initialize NVML: Driver/library version mismatch",
    ),
    Death(
        "loss_scale",
        "exception",
        Depth.ROOT,
        "A loss scale at its minimum",
        "The gradients are NaN or inf at any scale. Use bf16, lower the learning rate, or find the first NaN "
        "with --profile nan.",
        by_itself=r"loss scale already at minimum|Minimum loss scale reached",
    ),
    Death(
        "disk",
        "exception",
        Depth.ROOT,
        "A full disk",
        "Make room or raise the quota, and keep fewer checkpoints. The last one may be cut off, so check it.",
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"
        r"|unexpected pos \d+ vs|StorageFull|Not enough (free )?disk space",
    ),
    Death(
        "time_limit",
        "signal",
        Depth.ORDINARY,
        "The time limit",
        "Ask for more time, or save checkpoints and resume. Slurm warns ahead with --signal=USR1@120.",
        by_itself=r"DUE TO TIME LIMIT|PBS: job killed: (walltime|cput)|TERM_(RUN|CPU)LIMIT|DeadlineExceeded$"
        r"|State: TIMEOUT|exceeded hard wallclock time",
    ),
    Death(
        "preemption",
        "signal",
        Depth.ORDINARY,
        "Pre-emption",
        "The scheduler took the machine back. Save checkpoints often and on SIGTERM, and let the job be "
        "requeued.",
        by_itself=r"DUE TO (PREEMPTION|JOB REQUEUE)|TERM_PREEMPT|\bPREEMPTED\b"
        r"|(?i:\b(job|instance|pod) (was|has been) preempted)|Reason: +Evicted",
    ),
    Death(
        "node_failure",
        "signal",
        Depth.ORDINARY,
        "A node's failure",
        "The machine is at fault, not the job. Resume from a checkpoint, and exclude that node.",
        by_itself=r"DUE TO NODE FAILURE|srun: error: Node failure|\bNODE_FAIL\b",
    ),
    Death(
        "cancelled",
        "signal",
        Depth.ORDINARY,
        "The scheduler's SIGTERM",
        "Someone cancelled the job, or another of its steps failed. `sacct` or `bhist` says who.",
        by_itself=r"\*\*\* (JOB|STEP) \S+ ON \S+ CANCELLED AT|CANCELLED AT \d{4}"
        r"|TERM_(OWNER|ADMIN|FORCE_\w+):",
    ),
    Death(
        "killed_worker",
        "exception",
        Depth.ORDINARY,
        "A DataLoader worker that was killed",
        "That is most often the kernel's OOM killer, when RAM runs out; `dmesg` would show it. Lower "
        "num_workers, or ask for more RAM.",
        r"DataLoader worker .* is killed by signal: Killed",
    ),
    Death(
        "timeout",
        "exception",
        Depth.ORDINARY,
        "A collective's timeout",
        "The ranks that timed out were waiting for another. Look for one that hung or took another path: a "
        "branch on the rank, fewer batches, or a long evaluation or checkpoint on rank 0.",
        r"Timed out waiting \d+ms for (send|recv)|[Cc]ollective operation timeout|monitoredBarrier"
        r"|(wait|Socket) [Tt]imeout"
        r"|Timed out (initializing process group|after \d+ seconds waiting for clients)",
        r"Watchdog caught collective operation timeout|watchdog got stuck",
    ),
    Death(
        "cannot_start",
        "exception",
        Depth.ORDINARY,
        "",
        "Check the path, and that the job's environment is active.",
        by_itself=r"python[\d.]*: (can't open file|No module named)|execve\(\): .*No such file",
    ),
    Death(
        "lost_worker",
        "exception",
        Depth.SYMPTOM,
        "A DataLoader worker's death",
        "Run with num_workers=0 to see its error. If there is none, it ran out of RAM or of shared memory.",
        r"DataLoader worker .*(exited unexpectedly|is killed by signal)|Pin memory thread exited",
    ),
    Death(
        "lost_peer",
        "exception",
        Depth.SYMPTOM,
        "",
        "This process only lost another, such as a rank or a server. The cause is in that one's output, "
        "which may be on another node.",
        r"gloo[/:]|NCCL (error|communicator)|nccl(Remote|System|Internal|UnhandledCuda)Error"
        r"|Dist(Backend|Network|Store)Error|Connection (closed|reset) by peer|Broken pipe|Rendezvous\w+Error"
        r"|ActorDiedError",
    ),
    Death(
        "cuda_error",
        "exception",
        Depth.SYMPTOM,
        "",
        f"Such an error often follows from a full card or from a bad index. {_BLOCKING}",
        r"CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|NOT_INITIALIZED|INTERNAL_ERROR)|unspecified launch failure",
    ),
    Death(
        "other_xid",
        "exception",
        Depth.SYMPTOM,
        "An Xid error from the driver",
        "Xid 13, 31 and 43 come from a kernel's bad access. If healthy jobs get them too, suspect the card.",
        by_itself=r"NVRM: Xid \(",
    ),
    Death(
        "launcher",
        "exception",
        Depth.MESSENGER,
        "",
        "That is only the launcher's word. The cause is in the output of the process that failed.",
        r"^[\w.]*(ChildFailedError|CalledProcessError|SignalException|Process(Raised|Exited)Exception|RayTaskError\S*"
        r"|TrainingFailedError)\b|^\w+: Caught \w+ in (DataLoader worker|replica|pin memory)",
    ),
)

BY_NAME = {death.name: death for death in DEATHS}
LOST_WORKER = BY_NAME["lost_worker"]

_IN_AN_ERROR = [
    (re.compile("|".join(filter(None, (death.in_an_error, death.by_itself)))), death) for death in DEATHS
]
_BY_ITSELF = [(re.compile(death.by_itself), death) for death in DEATHS if death.by_itself]


@lru_cache(maxsize=256)
def in_an_error(text: str) -> Death | None:
    """The row for the text of an error, which starts with the name of its class if it has one."""
    return next((death for pattern, death in _IN_AN_ERROR if pattern.search(text)), None)


def proved_by(line: str) -> Death | None:
    return next((death for pattern, death in _BY_ITSELF if pattern.search(line)), None)


def is_vague(death: Death | None) -> bool:
    """Whether an error names no cause of its own: it is unknown, or only a lost connection."""
    return death is None or death.name == "lost_peer"


def is_a_lost_batch(stack: str) -> bool:
    """Whether an error came as a DataLoader took a batch from a worker, which must have died since."""
    return "resource_sharer.py" in stack and "dataloader.py" in stack


def depth_of(death: Death | None) -> Depth:
    return death.depth if death else Depth.ORDINARY

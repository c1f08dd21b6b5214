"""The settings that are measured, and their targets."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    title: str
    width: int
    blocks: int
    tokens: int  # per step, for each rank or tensor-parallel group
    ranks: int
    steps: int
    times_pytorch: float | None = None  # target: this many times as fast as FSDP2, with its tensor parallelism if split
    times_wrapper: float | None = None  # target: our wrapper class over PyTorch's
    tensor_parallel: int = 1
    compiles: bool = False
    times_graph: float | None = None  # target: over FSDP2 in a hand-made CUDA graph
    over_floor: float | None = None  # target: at most this many times the floor
    device: str = "cpu"
    threads: int = 1
    fake: bool = False  # one real rank in PyTorch's fake process group
    environment: dict = field(default_factory=dict)

    @property
    def vocabulary(self):
        return 8192 if self.device == "cpu" else 32000

    @property
    def shares_memory(self):
        return self.device == "cpu" and not self.environment

    @property
    def replicas(self):
        return self.ranks // self.tensor_parallel


GLOO = {"SHARDWISE_TRANSPORT": "gloo"}
GPU = {"device": "cuda", "fake": True, "threads": 4}
STEP = {**GPU, "compiles": True}

ROWS = {
    "cpu": Row("2 CPU ranks, 512x8, 128 tokens", 512, 8, 128, 2, 20, times_pytorch=2.2),
    "cpu-small": Row("2 CPU ranks, 128x24, 64 tokens", 128, 24, 64, 2, 40, times_pytorch=3.5, times_wrapper=3),
    "cpu-gloo": Row("2 CPU ranks, 512x8, 128 tokens, gloo forced", 512, 8, 128, 2, 20, 1.5, environment=GLOO),
    "cpu-8": Row("8 CPU ranks of 2 threads, 512x8, 128 tokens", 512, 8, 128, 8, 12, times_pytorch=3, threads=2),
    "gpu": Row("GPU, rank 0 of 8, 2048x16, 1,024 tokens", 2048, 16, 1024, 8, 40, times_pytorch=2, **GPU),
    "gpu-large": Row("GPU, rank 0 of 8, 2048x16, 8,192 tokens", 2048, 16, 8192, 8, 20, over_floor=1.05, **GPU),
    "tp": Row("Tensor parallel, 2 CPU ranks, 128x24, 64 tokens", 128, 24, 64, 2, 40, 3, tensor_parallel=2),
    "tp-4": Row(
        "Tensor parallel, 4 CPU ranks of 4 threads, 512x8, 128 tokens",
        512,
        8,
        128,
        4,
        20,
        3,
        tensor_parallel=4,
        threads=4,
    ),
    "tp-gpu": Row(
        "Tensor parallel, GPU, rank 0 of 8, 2048x16, 1,024 tokens", 2048, 16, 1024, 8, 40, 3, tensor_parallel=8, **GPU
    ),
    "grid": Row("2x2 grid of 4 CPU ranks, 128x24, 64 tokens", 128, 24, 64, 4, 20, 2.5, tensor_parallel=2),
    "step-cpu": Row("Compiled step, 2 CPU ranks, 512x8, 128 tokens", 512, 8, 128, 2, 20, 2.2, compiles=True),
    "step-gpu": Row(
        "Compiled step, GPU, rank 0 of 8, 2048x16, 1,024 tokens", 2048, 16, 1024, 8, 30, 3.8, times_graph=1.3, **STEP
    ),
    "step-gpu-small": Row(
        "Compiled step, GPU, rank 0 of 8, 768x12, 1,024 tokens", 768, 12, 1024, 8, 30, 15, times_graph=1.25, **STEP
    ),
    "step-gpu-large": Row(
        "Compiled step, GPU, rank 0 of 8, 2048x16, 8,192 tokens", 2048, 16, 8192, 8, 10, 1.15, **STEP
    ),
}
DEFAULT_ROWS = ["cpu", "cpu-small", "cpu-gloo", "tp"]
IMPORT_ONLY_TARGET = 2.0  # times FSDP2, on the rows that share memory
WRAPPER_TARGET = 1.05  # our wrapper class's time over our fully_shard's
STEP_MEMORY_TARGET = 1.1  # a compiled step's peak over our eager step's
MEMORY_TARGET = 1.05  # times PyTorch's peak

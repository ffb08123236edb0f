"""The problems that are timed."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple


class Case(NamedTuple):
    batch: int
    seq: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool
    spread: float = 1.0  # the standard deviation of the scaled scores

    @property
    def flops(self) -> float:
        full = 4 * self.batch * self.heads * self.seq**2 * self.head_dim
        return full / 2 if self.causal else full


GRID = [
    Case(16384 // seq, seq, 2048 // head_dim, 2048 // head_dim, head_dim, causal)
    for head_dim in (64, 128, 256)
    for causal in (False, True)
    for seq in (512, 1024, 4096, 16384)
]

# The head shapes of real models, at lengths that are not a multiple of any tile size.
MODELS = [
    Case(64, 257, 16, 16, 64, False),  # ViT-L/14
    Case(32, 577, 16, 16, 80, False),  # ViT-H at 336 pixels
    Case(8, 1500, 20, 20, 64, False),  # Whisper large's encoder
    Case(2, 4429, 24, 24, 128, False),  # a diffusion transformer
    Case(64, 203, 32, 8, 128, True),  # Llama 3 8B
    Case(4, 3001, 32, 8, 128, True),
    Case(16, 701, 14, 2, 64, True),  # Qwen2.5 0.5B
    Case(2, 4999, 28, 4, 128, True),  # Qwen2.5 7B
    Case(8, 1777, 32, 32, 80, True),  # Phi-2
    Case(4, 2345, 32, 32, 96, True),  # Phi-3 mini
    Case(4, 3333, 16, 8, 256, True),  # Gemma 2 9B
]

# The kernels are fastest when a row's maximum seldom jumps. In these cases it often does.
PEAKED = [case._replace(spread=5.0) for case in GRID if case.seq == 4096]

SUITES = {"grid": GRID, "models": MODELS, "peaked": PEAKED}

# Whole models and their shards under tensor parallelism, at the sizes of a training step.
TRAINED_MODELS = [
    Case(4, 4096, 32, 8, 128, True),  # Llama 3 8B
    Case(4, 4096, 64, 8, 128, True),  # Llama 3 70B
    Case(4, 8192, 8, 1, 128, True),  # an eighth of it
    Case(1, 3570, 64, 8, 128, True),
    Case(4, 4096, 28, 4, 128, True),  # Qwen2.5 7B
    Case(16, 1024, 28, 4, 128, True),
    Case(2, 4096, 64, 4, 128, True),  # Qwen3 235B
    Case(8, 2048, 14, 2, 64, True),  # Qwen2.5 0.5B
    Case(2, 4359, 4, 4, 128, True),  # an eighth of Llama 2 7B
    Case(4, 2345, 32, 32, 96, True),  # Phi-3 mini
    Case(2, 4096, 16, 8, 256, True),  # Gemma 2 9B
]

BACKWARD_SUITES = {"backward": GRID, "backward-models": TRAINED_MODELS}

# The heads of Llama 3 8B. One query reads `seq` cached tokens.
DECODING = [Case(batch, 131072 // batch, 32, 8, 128, False) for batch in (1, 4, 8, 16, 32, 64)]

# The shape on which each variant in mods.py runs.
VARIED = Case(4, 4096, 16, 16, 128, True)

# Ten times the tokens should take ten times the memory.
TRAINING = [Case(1, seq, 16, 16, 128, True) for seq in (16384, 163840)]

# The tokens that each entry of MIXES splits into sequences.
PACKED = Case(1, 65536, 16, 16, 128, False)

MIXES: dict[str, Callable[[Random], int]] = {
    "512 to 8192": lambda random: random.randint(512, 8192),
    "64 to 2048": lambda random: random.randint(64, 2048),
    # A median of about 150 and a tail of thousands. One in twenty is empty.
    "log-normal": lambda random: int(random.lognormvariate(5, 1.5)) * (random.random() > 0.05),
}


def mixed_lengths(mix: str, tokens: int) -> list[int]:
    """Return the same random lengths in every run. The last is cut so they sum to `tokens`."""
    random, lengths = Random(0), []
    while tokens:
        lengths.append(min(MIXES[mix](random), tokens))
        tokens -= lengths[-1]
    return lengths

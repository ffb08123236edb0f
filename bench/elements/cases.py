"""The calls that are timed. Each takes long enough for the host's time not to count."""

from typing import NamedTuple


class Kind(NamedTuple):
    dtype: str  # of Q
    kv_dtype: str
    peers: tuple[str, ...]
    tolerance: float  # of a result's relative error by its norm, for all contenders
    page_size: int | None = None


_SDPA, _FLOAT8 = ("efficient", "cuDNN"), "float8_e4m3fn"

KINDS = {
    "float32": Kind("float32", "float32", _SDPA, 1e-4),
    "tf32": Kind("float32", "float32", _SDPA, 1e-3),
    "wide": Kind("bfloat16", "bfloat16", _SDPA, 0.01),
    "latent": Kind("bfloat16", "bfloat16", ("FlashMLA",), 0.01, page_size=64),
    "fp8-cache": Kind("bfloat16", _FLOAT8, ("FA3",), 0.1, page_size=16),
    "fp8": Kind(_FLOAT8, _FLOAT8, ("FA3",), 0.1),
}
LATENT_COLUMNS = 512


class Case(NamedTuple):
    kind: str
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = False
    has_bias: bool = False  # a pair bias, which the batch shares
    is_backward: bool = False

    @property
    def name(self) -> str:
        marks = "-causal" * self.causal + "-bias" * self.has_bias + "-backward" * self.is_backward
        sizes = f"{self.batch}x{self.queries}x{self.keys}-h{self.heads}-d{self.head_dim}"
        return f"{self.kind}-{sizes}{marks}"

    @property
    def head_dim_v(self) -> int:
        return LATENT_COLUMNS if self.kind == "latent" else self.head_dim

    @property
    def flops(self) -> float:
        seen = self.keys - (self.queries - 1) / 2 * self.causal
        forward = (
            2 * self.batch * self.heads * self.queries * seen * (self.head_dim + self.head_dim_v)
        )
        return forward * (2.5 if self.is_backward else 1)


CASES = [
    *(
        Case("float32", 8, 2048, 2048, 8, 8, dim, has_bias=bias, is_backward=backward)
        for backward in (False, True)
        for bias in (False, True)
        for dim in (32, 64, 128)
    ),
    *(Case("tf32", 8, 2048, 2048, 8, 8, dim) for dim in (64, 128)),
    *(
        Case("wide", 1, 8192, 8192, 8, 8, 512, causal, is_backward=backward)
        for backward in (False, True)
        for causal in (False, True)
    ),
    *(
        Case("latent", 128, queries, 4096, heads, 1, 576, causal=True)
        for heads in (16, 64, 128)
        for queries in (1, 4)
    ),
    *(Case("fp8-cache", batch, 1, 2**18 // batch, 32, 8, 128, causal=True) for batch in (1, 8, 64)),
    *(
        Case("fp8", 1, 16384, 16384, 2048 // dim, 2048 // dim, dim, causal)
        for dim in (64, 128, 256)
        for causal in (False, True)
    ),
]

"""Attention with your own score_mod and mask_mod, checked against the float64 reference.

On a GPU, Numba compiles both functions into the kernel. Without one, the simulator calls them as
they are, so a breakpoint in either works.
"""

from typing import Any

import numpy as np

import numba_fa

SEQ, HEADS, HEAD_DIM, FARTHEST = 96, 2, 32, 15


def main(backend: Any = "auto") -> None:
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 1, SEQ, HEADS, HEAD_DIM)).astype(np.float16)

    # The functions may read arrays that are where q is. With CuPy or PyTorch, that is the GPU.
    bias = random.standard_normal((HEADS, FARTHEST + 1)).astype(np.float32)
    document = np.repeat([0, 1, 2], [40, 24, 32])

    def add_distance_bias(score: float, batch: int, head: int, q_index: int, k_index: int) -> float:
        return score + bias[head, min(abs(q_index - k_index), FARTHEST)]

    def earlier_in_document(batch: int, head: int, q_index: int, k_index: int) -> bool:
        return k_index <= q_index and document[q_index] == document[k_index]

    mods: dict[str, Any] = {"score_mod": add_distance_bias, "mask_mod": earlier_in_document}
    out = numba_fa.attention(q, k, v, **mods, backend=backend)

    error = np.abs(out - numba_fa.reference.attention(q, k, v, **mods)).max()
    print(f"Largest error against float64: {error:.1e}")
    if not error <= np.spacing(np.abs(v).max()):
        raise SystemExit("That is more than one float16 step of v: the result is wrong.")


if __name__ == "__main__":
    main()

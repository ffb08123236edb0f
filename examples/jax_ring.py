"""Causal ring attention in JAX, over all its devices, with gradients.

    JAX_NUM_CPU_DEVICES=2 python examples/jax_ring.py    # in the simulator, without GPUs

Each device holds one run of the tokens. That is the simplest ring, and its last device has the most
work.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import numba_fa

BACKEND: Any = "cuda" if jax.default_backend() == "gpu" else "simulator"
attend = partial(numba_fa.attention, return_lse=True, out_dtype=jnp.float32, backend=BACKEND)


def ring_attention(q: Any, k: Any, v: Any) -> Any:
    """Attend on one device's tokens. JAX differentiates the calls, the merges and the transfers."""
    devices, (batch, tokens, _, _) = jax.lax.axis_size("tokens"), k.shape
    out, lse = attend(q, k, v, causal=True)
    for step in range(1, devices):
        k, v = jax.lax.ppermute((k, v), "tokens", [(i, (i + 1) % devices) for i in range(devices)])
        # These keys are all earlier than the queries, or all later.
        seen = jnp.where(jax.lax.axis_index("tokens") >= step, tokens, 0)
        part = attend(q, k, v, key_range=jnp.tile(jnp.array([0, seen]), (batch, 1)))
        out, lse = numba_fa.merge_attention([out, part[0]], [lse, part[1]], backend=BACKEND)
    return out


def main() -> None:
    mesh, by_token = jax.make_mesh((jax.device_count(),), ("tokens",)), jax.P(None, "tokens")
    shape = (1, 4096 * mesh.size, 8, 64) if BACKEND == "cuda" else (1, 8 * mesh.size, 1, 8)
    q, k, v = jax.random.normal(jax.random.key(0), (3, *shape), jnp.bfloat16)

    def gradient_by_k(function: Any, *arrays: Any) -> Any:
        return jax.jit(jax.grad(lambda *x: jnp.sin(function(*x)).sum(), 1))(*arrays)

    whole = gradient_by_k(lambda *x: attend(*x, causal=True)[0], q, k, v)
    with jax.set_mesh(mesh):
        ring = jax.shard_map(ring_attention, in_specs=by_token, out_specs=by_token)
        spread = gradient_by_k(ring, *jax.device_put((q, k, v), by_token))
    whole, spread = (jax.device_get(x).astype("float32") for x in (whole, spread))
    error = abs(spread - whole).max() / abs(whole).max()
    print(f"On {mesh.size} devices ({BACKEND}), dK differs from one device's by {error:.1e}.")


if __name__ == "__main__":
    main()

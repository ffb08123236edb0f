"""What a family of kernels tells the planner about itself."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...kernels.backward.params import BackwardParams
from ...kernels.common.forward_params import ForwardParams
from ...spec.backward import BackwardSpecialisation
from ...spec.element import Elements
from ...spec.features import Features
from ...spec.gpu import Gpu
from ...spec.launch import Launch
from ...spec.layout import Layout
from ...spec.specialisation import WIDEST_SUM, Specialisation, round_up
from ..buffers import Buffer, Buffers, SizedCall, ceil_div

_BYTES_IN_FLIGHT = 64 * 1024  # for a multiprocessor to draw its full share of the bandwidth
_RESERVED_SHARED_BYTES = 1024  # for each block


class Tiles(NamedTuple):
    block_q: int
    block_k: int
    warps: int


class Problem(NamedTuple):
    """This is what decides a kernel's tiles."""

    elements: Elements
    head_dim: int
    head_dim_v: int
    features: Features
    packed_rows: int = 0  # in decoding, these are the queries of all heads of a GQA group
    adds_dq: bool = False  # the tiles are for a transposed pass that adds up dQ too

    @property
    def widest(self) -> int:
        return max(self.head_dim, self.head_dim_v)

    @property
    def is_bulky(self) -> bool:
        """Whether a row takes so much shared memory that only small tiles fit, or none."""
        return self.elements.splits_operands or self.widest > WIDEST_SUM


class Family:
    """A forward and a backward kernel. The defaults here suit one thread block for each task."""

    name: str  # as `KernelConfig.kernel` gives it
    forward: Any  # the kernels
    backward: Any
    forward_config: type[Specialisation]
    backward_config: type[BackwardSpecialisation]

    alignment = 16  # of rows in global memory, in bytes, unless an element is wider
    is_fast = True  # whether it can ever beat another family that also runs
    relative_time = 2  # a forward step takes about so many times as long as one of "wgmma"
    pairs_tasks = False  # whether a thread block takes a long causal task and a short one
    searched_tiles: tuple[tuple[int, ...], ...]  # `autotune` tries these values of `Tiles`' fields

    backward_plans: tuple[tuple[str, ...], ...]
    """What each pass makes, from the plan with the fewest products to that with fewest registers.

    "q" alone is the query pass. The others are transposed, and add up any dQ atomically.
    """

    # The simulator takes about two minutes for so many multiply-adds, and a score costs as much as
    # so many of them, however narrow the heads are.
    simulated_work, least_work_per_score = 2**28, 128

    def why_not(self, gpu: Gpu, elements: Elements) -> str | None:
        """Return why the kernels cannot run, as the end of a sentence, or None if they can."""
        return "has no tensor cores for float64" if elements.dtype == "float64" else None

    def forward_class(self, problem: Problem) -> type[Specialisation]:
        """Return the class of the forward kernel's config."""
        return self.forward_config

    def forward_tiles(self, problem: Problem) -> Iterator[Tiles]:
        """Yield tiles from the fastest to the smallest."""
        raise NotImplementedError

    def smaller_tiles(self, config: Specialisation) -> Iterator[Tiles]:
        """Yield tiles that suit calls with few keys, or with few tasks, better than these."""
        return iter(())

    def backward_tiles(self, problem: Problem, gpu: Gpu) -> Iterator[Tiles]:
        """Yield the tiles of a backward pass, from the fastest to the smallest."""
        raise NotImplementedError

    def fields(self, problem: Problem, columns: int) -> dict[str, Any]:
        """Return a config's fields besides its sizes, for a kernel that sums so many columns."""
        fields = problem.features.features() | problem.elements.elements()
        # Only 16-bit weights are coarse enough to hide the optimised softmax's rounding.
        fields["optimized_softmax"] = not problem.elements.splits_operands
        return fields | {"column_groups": 2 if columns > WIDEST_SUM else 1}

    def is_outrun(self, block_k: int | None, problem: Problem) -> bool:
        """Return whether the next family's forward kernel is faster. None is the user's block_k."""
        return False

    def why_switches_misfit(self, config: Any) -> str | None:
        """Return why the switches of a config do not suit its tiles, or None if they do."""
        return None

    def for_pages(self, config: Any, call: SizedCall) -> Specialisation:
        """Return the config that suits the size of the call's pages."""
        return config

    def for_task_length(self, config: Any, columns: int) -> BackwardSpecialisation:
        """Return the config that suits backward tasks that stream at most so many columns."""
        return config

    def for_pass(self, config: Any) -> BackwardSpecialisation:
        """Return a backward pass's config with any fields that only this family has filled in."""
        return config

    def padded(self, problem: Problem) -> Problem:
        """Return the problem with the head dims that the kernels work with, in whole chunks."""
        elements = problem.elements
        values = max(elements.kv_element.chunk_values, elements.operand.chunk_values)
        dim, dim_v = round_up(problem.head_dim, values), round_up(problem.head_dim_v, values)
        return problem._replace(head_dim=dim, head_dim_v=dim_v)

    def can_address(self, layout: Layout, width: int) -> bool:
        """Return whether threads can use these rows in place, as rows of `width` values."""
        shape, (batch, token, head, column), _, item_bytes, _, misalignment = layout
        return 0 in shape or (
            shape[3] == width
            and (column == item_bytes or width == 1)
            and math.gcd(misalignment, batch, token, head) % max(self.alignment, item_bytes) == 0
            and abs(token) < 2**31 * item_bytes
        )

    def fewest_keys_to_add(self, config: Specialisation, has_few_tasks: bool) -> int:
        """Return the keys that a query must see for atomic sums of dQ to beat a pass of its own."""
        return 0

    def for_uneven_tasks(self, config: Any) -> Specialisation:
        """Return the config with a dynamic schedule, if the family has one."""
        return config

    def can_load(self, config: Specialisation, layout: Layout) -> bool:
        """Return whether addressable rows can also be loaded into tiles."""
        return True

    def blocks_at_once(self, config: Specialisation, gpu: Gpu) -> int:
        """Return how many thread blocks fit on the GPU and are of use in decoding."""
        reserved = _RESERVED_SHARED_BYTES
        by_memory = (gpu.shared_bytes + reserved) // (config.shared_bytes + reserved)
        by_registers = 65536 // (config.threads * config.registers_at_start)
        # Each block has a tile of K or of V on its way.
        tile_bytes = (
            config.block_k * (config.head_dim + config.head_dim_v) * config.kv_element.bytes
        )
        enough = ceil_div(2 * _BYTES_IN_FLIGHT, tile_bytes)
        return gpu.multiprocessors * min(by_memory, by_registers, enough)

    def forward_launches(
        self, call: SizedCall, gpu: Gpu, config: Any, params: ForwardParams, qkv: Sequence[Buffer]
    ) -> list[Launch]:
        return [Launch(self.forward, config, params, params.schedule.tasks())]

    def backward_launches(
        self, call: Buffers, gpu: Gpu, config: Any, params: BackwardParams, inputs: Sequence[Buffer]
    ) -> list[Launch]:
        """Return the launches of a pass. `inputs` are its two held and two streamed arrays."""
        return [Launch(self.backward, config, params, params.tasks.schedule.tasks())]


def decoding_tiles(block_k: int, rows: int) -> Tiles:
    """Decoding waits for memory, and many small blocks keep enough loads in flight."""
    return Tiles(16, block_k, 1) if rows <= 16 else Tiles(64, block_k, 4)

"""The flex suite's cases."""

from typing import NamedTuple

from ..cases import Case


class FlexCase(NamedTuple):
    variant: str  # in `mods.FLEX_VARIANTS`
    sizes: Case
    is_tuned: bool  # whether FlexAttention gets max-autotune


# The batch is large enough that the shortest kernel still hides an eager call's host time.
_USUAL, _LONG = Case(8, 4096, 16, 16, 128, False), Case(1, 2**17, 16, 16, 128, False)
_NARROW = Case(12, 56 * 56, 24, 24, 64, False)

FLEX_CASES = {
    **{
        name: FlexCase(name, _USUAL, True)
        for name in ("documents", "neighbourhoods", "prefix-lm", "window", "alibi", "learned-table")
    },
    **{f"{name}-128k": FlexCase(name, _LONG, False) for name in ("documents", "window")},
    **{f"{x}-narrow": FlexCase(x, _NARROW, True) for x in ("neighbourhoods", "window", "alibi")},
}

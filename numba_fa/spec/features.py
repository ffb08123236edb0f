"""Which of attention's features a call uses. A feature that it lacks costs no instruction."""

from dataclasses import fields
from functools import cached_property
from typing import Any

from .element import Element
from .frozen import frozen


@frozen(kw_only=True)
class Features:
    """A `Spec` holds these flags, and every attention kernel's config inherits them."""

    # ---- Masks ----
    causal: bool = False  # or the window has a right side, which is the same to a kernel
    windowed: bool = False  # the window has a left side
    has_key_range: bool = False
    has_mask: bool = False
    has_tree: bool = False
    mask_mod: Any = None  # this and the other functions are `UserFunction`s

    # ---- Scores ----
    softcapped: bool = False
    alibi_slopes: Element | None = None
    bias: Element | None = None
    score_mod: Any = None
    score_mod_derivative: Any = None
    capture_gradients: Any = None  # this adds up the gradients of the arrays that `score_mod` reads
    sums_diagonals: bool = False  # that function treats all the scores of a diagonal alike
    sinks: Element | None = None
    dropout: bool = False
    rotary: Element | None = None  # the type of the tables that rotate Q and the new keys

    # ---- Factors from stored values to real ones ----
    scaled: bool = False  # there are any, as numbers or as arrays
    q_scale: Element | None = None  # these are the types of those that are arrays
    k_scale: Element | None = None
    v_scale: Element | None = None

    # ---- Where the rows are ----
    varlen: bool = False
    cached: bool = False
    paged: bool = False
    batch_invariant: bool = False
    shares_kv: bool = False  # V is the first columns of K, and one tile holds both

    # ---- How the work is cut up, which the planner decides ----
    packs_heads: bool = False  # the heads of a GQA group share a tile of queries
    splits_keys: bool = False  # several tasks may share the keys of the same queries
    lists_tasks: bool = False  # an earlier kernel splits them, by lengths that are on the device
    transposed: bool = False  # keys and queries trade places, as `kernels.backward.tasks` explains

    def features(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Features)}

    @cached_property
    def patterned(self) -> bool:
        """Whether any single score may be hidden. A block summary then says in which blocks."""
        return self.has_mask or self.mask_mod is not None

    @cached_property
    def calls_functions(self) -> bool:
        """Whether the kernel calls any of the user's functions, which may fail."""
        return self.score_mod is not None or self.mask_mod is not None

    @cached_property
    def starts_before_keys(self) -> bool:
        """Whether a task's first block may start before its keys, in rows that are not read.

        Batch invariance needs that: a key must be in the same place of a block for every query.
        """
        return self.batch_invariant and (self.windowed or self.has_key_range)

    @cached_property
    def masks_start(self) -> bool:
        """Whether a block may hold keys that come before those that a query sees."""
        return self.windowed or self.starts_before_keys

    @cached_property
    def hides_early_keys(self) -> bool:
        """Whether a query may see nothing at the start of its task's keys."""
        return any((self.masks_start, self.patterned, self.bias, self.score_mod))

    @cached_property
    def adds_logits(self) -> bool:
        """Whether there are logits that can be brought to the size of the unscaled scores."""
        return any((self.alibi_slopes, self.sinks))

    @cached_property
    def scales_first(self) -> bool:
        """Whether the scores are scaled before the softmax, and not inside its exponentials."""
        return any((self.bias, self.score_mod, self.softcapped and self.adds_logits))

    @cached_property
    def triangular(self) -> bool:
        """Whether tasks grow longer, or shorter, along a sequence."""
        return self.windowed if self.transposed else self.causal

    @cached_property
    def per_task_key_range(self) -> bool:
        return self.has_key_range or self.varlen or self.cached or self.splits_keys

    @cached_property
    def checks_in_tasks(self) -> bool:
        """Whether tasks report bad lengths. Those of a packed batch are checked beforehand."""
        return self.has_key_range or self.cached

    @cached_property
    def dynamic_schedule(self) -> bool:
        """Whether only the device knows how long each task is."""
        return self.has_key_range or self.varlen or self.cached or self.patterned

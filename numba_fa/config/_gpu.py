"""What the choice of a kernel needs to know about a GPU."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that one block can have
    multiprocessors: int
    l2_bytes: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability[0]}{self.capability[1]})"

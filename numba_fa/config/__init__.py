"""What is fixed when a kernel is compiled. Only `KernelConfig` and `LADDER` are public."""

from ._hopper import HopperSpecialisation as HopperSpecialisation
from ._kernel_config import KernelConfig
from ._ladder import LADDER
from ._specialisation import Specialisation as Specialisation

__all__ = ["LADDER", "KernelConfig"]

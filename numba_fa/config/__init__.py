"""What is fixed when a kernel is compiled. Only `KernelConfig` is public."""

from ._hopper import HopperSpecialisation as HopperSpecialisation
from ._kernel_config import KernelConfig
from ._specialisation import Specialisation as Specialisation

__all__ = ["KernelConfig"]

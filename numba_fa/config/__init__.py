"""What is fixed when a kernel is compiled. Only `KernelConfig` and `LADDER` are public."""

from ._backward import BackwardSpecialisation as BackwardSpecialisation
from ._backward import HopperBackward as HopperBackward
from ._hopper import HopperSpecialisation as HopperSpecialisation
from ._kernel_config import KernelConfig
from ._ladder import LADDER
from ._precision import Precision as Precision
from ._specialisation import Specialisation as Specialisation
from ._variant import Variant as Variant

__all__ = ["LADDER", "KernelConfig"]

"""GPUs to plan and compile for, whether or not one is here."""

from numba_fa.config._gpu import Gpu

KB, MB = 2**10, 2**20

GPUS = {
    "sm_75": Gpu("T4", (7, 5), 64 * KB, 40, 4 * MB),
    "sm_80": Gpu("A100", (8, 0), 163 * KB, 108, 40 * MB),
    "sm_86": Gpu("RTX 3090", (8, 6), 99 * KB, 82, 6 * MB),
    "sm_89": Gpu("L4", (8, 9), 99 * KB, 58, 48 * MB),
    "sm_90": Gpu("H100", (9, 0), 227 * KB, 132, 50 * MB),
    "sm_120": Gpu("RTX 5090", (12, 0), 99 * KB, 170, 96 * MB),
}

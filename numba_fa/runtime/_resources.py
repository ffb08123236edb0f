"""What a compiled kernel takes, read from its cubin and the linker's log."""

import re
import struct
from typing import NamedTuple

from ._cubins import Compiled

_INSTRUCTION_BYTES = 16  # since sm_70
_EXECUTABLE = 4  # a flag of ELF sections


class Resources(NamedTuple):
    registers: int  # per thread, at launch
    local_bytes: int  # per thread: spills, and arrays that did not stay in registers
    instructions: int  # in the code, not as executed


def resources_of(compiled: Compiled) -> Resources:
    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, compiled.log)))

    return Resources(
        largest(r"Used (\d+) registers"),
        largest(r"(\d+) bytes (?:stack frame|spill stores)"),
        _code_bytes(compiled.cubin) // _INSTRUCTION_BYTES,
    )


def _code_bytes(elf: bytes) -> int:
    table, entry_size, entries = struct.unpack_from("<40xQ10xHH", elf)
    sections = (struct.unpack_from("<8xQ16xQ", elf, table + i * entry_size) for i in range(entries))
    return sum(size for flags, size in sections if flags & _EXECUTABLE)

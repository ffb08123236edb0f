"""Nothing that a call remembers may grow with the calls' shapes, values or functions."""

import re
from pathlib import Path

import numba_fa

UNLIMITED_CACHE = r"^ *@(?:functools\.)?(?:cache|lru_cache\(maxsize=None\))\n *def (\w+)"
EMPTY_CONTAINER = r"^(\w+)(?:: .*)? = (?:\{\}|\[\]|(?:set|deque|cache|defaultdict)\()"

# Why each stays small. One that is not listed here needs an `lru_cache` with a size.
KNOWN = {
    "a single entry": "backends._warned cubin_cache._warned toolchain.compiler_versions "
    "fault_record._addresses availability.why_no_gpu "
    "transformers_batching.allow_continuous_batching",
    "one for each function that Dynamo has traced": "lifted._keys lifted._lifted",
    "one for each device": "driver.describe_device driver.primary_context seeds._prepare_renewal",
    "one for each dtype, library or block size": "cupy._dtype operands._instances "
    "clocks._zero_vector wgmma._chunk_offsets",
    "one for each declaration or file": "calls._call_template calls._function_type "
    "calls._IMPLEMENTATIONS declarations.DEVICE_FUNCTIONS "
    "declarations.EDITED_FILES declarations.INSTRUCTIONS declarations.STRUCTS",
    "a limit of its own": "modules._permanent operands._by_class",
    "part of an entry of a limited cache": "compilation.rule",
    "part of Numba's own records, which grow with each compile": "calls.signature_for",
    "only what the GPU still needs": "graphs._graphs keep_alive._in_flight modules._dropped",
    "one for each open context": "sdpa_patch._active",
    "one for each live process": "worker._running",
}


def test_every_other_cache_has_a_limit():
    package = Path(numba_fa.__file__).parent
    found = {
        f"{path.stem}.{name}"
        for path in package.rglob("*.py")
        for pattern in (UNLIMITED_CACHE, EMPTY_CONTAINER)
        for name in re.findall(pattern, path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    assert found == set(" ".join(KNOWN.values()).split())

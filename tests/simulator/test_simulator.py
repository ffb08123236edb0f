import subprocess
import sys


def test_needs_no_nvidia_package():
    program = """
import sys
sys.modules.update(dict.fromkeys(["cuda", "numba", "numba_cuda", "llvmlite", "cupy"]))
from numba_fa.__main__ import main
sys.exit(main(["demo"]) or main(["info"]))
"""
    text = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "Running in the CPU simulator" in text
    assert "Largest error against float64" in text
    assert 'pip install ".[cu12]"' in text.partition("Missing")[2]

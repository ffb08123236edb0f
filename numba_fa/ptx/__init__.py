"""The PTX instructions that Numba lacks. Private to numba_fa.

Each is a C function in a .cu file, and a Python function of the same name in the module beside it.
The Python body says what the instruction does, and is what the simulator runs.
"""

"""Any library's array as an address and a layout, and results back again. Private to numba_fa.

No array library is imported until one of its arrays arrives.
"""

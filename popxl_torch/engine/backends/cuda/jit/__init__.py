"""The kernels' Triton source. Only `launch` imports these modules, and only they import Triton.

A tensor arrives as a `View`. Names in capitals are fixed when a kernel is compiled.
"""

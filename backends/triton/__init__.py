"""The one Triton back end, which CUDA and XPU share.

    device.py                      the Device, on a GPU and emulated
    emit.py                        Kernel -> a self-contained Python file, by way of
                                   tiling.py, function.py, scatter.py, expressions.py and spelling.py
    spec.py                        the table in that file that says how to compile and launch it
    launch.py                      builds it and runs it on a GPU, with autotune.py and faults.py
    emulate.py                     runs it on CPU tensors, with interpreter.py and numerics.py

Only compat.py imports Triton, and emitting does not import compat.py.
"""

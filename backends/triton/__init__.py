"""The one Triton back end, which CUDA and XPU share.

    device.py                      the Device, on a GPU and emulated
    configure.py                   Kernel -> its block sizes, with tiling.py, row_tiling.py and matrix_tiling.py
    passes.py                      the passes on the tile IR, with reductions.py, matrices.py and uniform.py
    emit.py                        the tile IR -> a self-contained Python file, by way of
                                   printer.py, expressions.py, scatter.py and spelling.py
    spec.py                        the table in that file that says how to compile and launch it
    launch.py                      builds it and runs it on a GPU, with autotune.py and faults.py
    emulate.py                     runs it on CPU tensors, with interpreter.py and numerics.py

Only compat.py imports Triton, and emitting does not import compat.py.
"""

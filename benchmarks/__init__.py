"""Times refcompiler beside eager PyTorch and Inductor, and checks that they agree. Run `python -m benchmarks`."""

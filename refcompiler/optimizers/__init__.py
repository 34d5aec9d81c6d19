"""Optimizers: a second way into the pipeline, for the `step` of PyTorch's own.

Dynamo can trace a step, but poorly. It traces and guards every parameter anew, breaks the graph wherever the algorithm
reads a number, and compiles again when the learning rate changes. Yet a step is only one small function, applied to
many tensors. So that function is written here, traced once for each layout, and repeated in one ATen graph.

    rules.py      each algorithm's update of one parameter
    cohorts.py    reads from an optimizer what one step has to update
    graph.py      makes the ATen graph for that
    clipping.py   finds a closure that only clips, and computes its norm
    step.py       what is called in place of `optimizer.step`
"""

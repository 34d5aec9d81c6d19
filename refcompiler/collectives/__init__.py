"""Collectives: what the compiler does about `torch.distributed`'s, which stay library calls.

A traced collective is two ops. One starts it and returns a tensor that is not filled yet, and the other waits:

    pending = all_reduce(x, "sum", group)
    total = wait_tensor(pending)

Ranks compile on their own and never confer, and they may have other sizes, thread counts and caches. So one rule holds
throughout this package: nothing that a rank sends, nor the order in which it does, may follow from a size that only
that rank knows.

    recompute.py    keeps the cut between forward and backward from deciding which collectives run
    waits.py        removes waits that repeat another
    buckets.py      merges small collectives, if the user vouches that all ranks run the same program
    tasks.py        finds what must come before what in a plan
    overlap.py      moves independent work between each start and its wait
"""

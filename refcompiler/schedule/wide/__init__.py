"""Keeps wide matrices out of memory: those that are made from two thin ones, and at once reduced again.

regions.py, accesses.py     find each wide matrix, with the steps that compute it and those that reduce it
simplify.py                 rewrite those steps so that each takes the matrix whole, along rows or along columns
pieces.py, copies.py        do that for its coordinates, and for reductions in both directions
chains.py                   gives a matrix to one kernel, which keeps it in registers or in cache
cuts.py, chunks.py          compute any that is left a chunk at a time, in a loop on the host
"""

"""The intermediate representations, all immutable data.

index -> expr -> program (after lowering) -> kernel and plan (after scheduling)
"""

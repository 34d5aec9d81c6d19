"""Quantities as people read them."""

from __future__ import annotations


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{('es' if noun.endswith('ch') else 's') * (count != 1)}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def flop_rate(flops: float) -> str:
    return _scaled(flops / 1e6, ("MFLOP/s", "GFLOP/s", "TFLOP/s", "PFLOP/s"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def _scaled(amount: float, units: tuple[str, ...]) -> str:
    while round(amount) >= 1000 and len(units) > 1:
        amount, units = amount / 1000, units[1:]
    return f"{amount:.{'0f' if amount >= 100 else '3g'}} {units[0]}"

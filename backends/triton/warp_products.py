"""Keeps the order of a sum where each warp runs its own matrix instructions, as it does in Hopper's smallest tiles.

An instruction adds 16 terms, of which a thread holds two pairs. For a decoded operand Triton gives a thread a longer
run of neighbours instead, and shares that out between several instructions. So both operands' terms are dealt out
beforehand (`deg_dealt`), and each instruction gets the 16 that it has in a large tile.
"""

from deg.compiler.dtypes import DTYPES
from deg.compiler.ir.expr import walk
from deg.compiler.ir.tile import Dot


def run_of(dot: Dot) -> int:
    """The neighbours that Triton gives a thread: a word of the narrowest type loaded, and twice that if joined."""
    nodes = list(walk([dot.left, dot.right]))
    size = min(2, *(DTYPES[one.dtype].size for one in nodes if one.op == "fetch"))
    joined = any(one.op == "lane_bit" or (one.op == "spread" and one.attr.halves) for one in nodes)
    return 4 // size * (2 if joined else 1)

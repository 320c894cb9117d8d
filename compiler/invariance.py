"""Proves that a row of the batch gets the same bits in any batch, or says why that cannot be proved.

The schedules see to the order of arithmetic. What is left to show is that the spec's own formula for a row uses nothing
but that row, and that the row's sums begin where the compiler takes them to.
"""

from collections.abc import Iterator

from deg.compiler.ir import host
from deg.compiler.ir.algebra import Rewriter
from deg.compiler.ir.expr import BINDERS, Expr, const, deep_recursion, node, static, walk
from deg.compiler.ir.program import Loop, Program, Statement, Store, Tensor, loads_in
from deg.compiler.passes.filters import filters_of, start_in


def doubts(program: Program) -> list[str]:
    """Why a row's bits may follow its batch. There are none if it is proved that they do not."""
    with deep_recursion():
        return list(dict.fromkeys(_Rows(program).in_body(program.body))) if program.batch else []


def verdict(program: Program) -> str:
    """For people."""
    if not program.batch:
        return "no `batch` is declared, so nothing is promised of rows"
    if reasons := doubts(program):
        return f"not proved for the rows of {program.batch}: {'; '.join(reasons)}"
    return f"proved: a row of {program.batch} has the same bits in any batch"


class _Rows:
    def __init__(self, program: Program) -> None:
        self.program = program

    def counts_rows(self, value: Expr) -> bool:
        return any(host.name_of(leaf) == self.program.batch for leaf in host.inputs([value]))

    def in_body(self, body: tuple[Statement, ...], own: tuple[Expr, ...] = ()) -> Iterator[str]:
        """`own` holds the indices of the loops around it that offsets give each row a range of its own."""
        for one in body:
            if not isinstance(one, Loop):
                yield from self.in_store(one, own)
            elif self.counts_rows(one.extent):
                yield f"the loop over `{one.index.attr}` runs over the batch"
            else:
                by_offsets = one.offsets_row in self.program.rows_in(one.rows)
                yield from self.in_body(one.body, (*own, one.index + one.first) if by_offsets else own)

    def own_entry(self, subscript: Expr, extent: Expr, row: Expr | None) -> Expr | None:
        """Which of the row's own entries of an axis this is, if any. Of `B + 1` offsets, two are a row's own."""
        size = next(leaf for leaf in host.inputs([extent]) if host.name_of(leaf) == self.program.batch)
        spare, ahead = static(extent - size), static(subscript - row) if row else None
        return const(ahead) if spare is not None and ahead is not None and 0 <= ahead <= spare else None

    def in_store(self, store: Store, own: tuple[Expr, ...]) -> Iterator[str]:
        rows = self.program.rows_in(store.domain)
        row = next(one for one in store.domain if one in rows) if rows else None
        if not row and store.value.op == "const":  # such as the zeros of what no row stores
            return
        name, reasons = _name(store.tensor), []
        if len(rows) > 1:
            reasons.append(f"`{name}` pairs rows with one another")

        def without_own_row(access: Expr, verb: str = "reads") -> Expr:
            """What remains of an access once its place in the batch is accounted for."""
            if access.op != "load":
                return access
            axes = zip(access.args, access.attr.shape, strict=True)
            rest = [self.own_entry(at, extent, row) if self.counts_rows(extent) else at for at, extent in axes]
            if None in rest:
                reasons.append(f"it {verb} other rows of `{_name(access.attr)}`")
            return node("load", access.dtype, tuple(at or const(0) for at in rest), access.attr)

        strip = Rewriter(without_own_row)
        place = node("load", store.tensor.dtype, tuple(map(strip, store.subscripts)), store.tensor)
        rest = [without_own_row(place, "stores to"), strip(store.value), strip(store.guard)]
        apart = any(one in own or row in self.program.told_apart(one, store.domain) for one in store.subscripts)
        if row and not apart and not any(map(self.counts_rows, store.tensor.shape)):
            reasons.append(f"different rows may store to the same element of `{name}`")
        yield from reasons
        binders = [one for one in walk(store.expressions, lambda one: one.heavy) if one.op in BINDERS]
        if across := [one for one in binders if self.counts_rows(one.args[0]) or self.counts_rows(one.args[1])]:
            yield f"the range of `{across[0].attr[1].attr}` follows the size of the batch"
        elif any(host.name_of(leaf) == self.program.batch for leaf in host.inputs(rest)):
            yield f"`{name}` depends on the size of the batch"
        if row and any(row in one.free for one in rest):
            yield f"`{name}` depends on the row's own number"
        for binder in binders if row else ():
            if row and _hides_its_start(binder, row):
                yield (
                    "a filter picks the row's terms out of those that all rows share, so where "
                    f"`{binder.attr[1].attr}` begins for a row cannot be told; give that as the start of its range"
                )


def _hides_its_start(binder: Expr, row: Expr) -> bool:
    bound, tests = binder.attr[1], filters_of(binder)
    picking = [one for one in tests if any(bound in load.free for load in loads_in([one])) and row in one.free]
    if not picking or row in binder.args[0].free or any(start_in(one, bound) for one in tests):
        return False
    return not any({bound, row} <= one.free for one in loads_in(binder.args[2:]))


def _name(tensor: Tensor) -> str:
    return tensor.name.split(".")[0]

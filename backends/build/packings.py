"""Packed tensors in manifests and traces: which a variant takes, and how a host lays their bytes out."""

from collections.abc import Iterable, Mapping

from deg.compiler.errors import Error
from deg.compiler.formats.format import Format
from deg.compiler.formats.packing import Packing
from deg.compiler.formats.planes import arrange, moves
from deg.compiler.ir.facts import LARGEST_SIZE
from deg.compiler.ir.program import Variant
from deg.templates.binder import Json


class UnknownFormat(Error):
    """A file names a format that the specs at hand lack, or that has changed since."""


def packed_entry(variant: Variant) -> Json:
    return {
        name: {"format": one.format.name, "width": one.width, "bytes": one.raw_bytes} for name, one in variant.packed
    }


def packed_in(entry: Json, formats: Mapping[str, Format]) -> tuple[tuple[str, Packing], ...]:
    found = []
    for tensor, one in sorted(entry.items()):
        name, width = one["format"], one["width"]
        if type(name) is not str or type(width) is not int or not 0 <= width <= LARGEST_SIZE:
            raise ValueError
        if name not in formats:
            raise UnknownFormat(f"the format `{name:.60}`, which is in none of the specs given; name its file too")
        packing = Packing(formats[name], width)
        if width % packing.format.values or packing.raw_bytes != one["bytes"]:
            raise UnknownFormat(f"a format `{name}` whose blocks are not those of the one in the specs given")
        found.append((tensor, packing))
    return tuple(found)


def formats_entry(packings: Iterable[Packing]) -> Json:
    """A host knows a format by its name alone."""
    formats: dict[str, Format] = {}
    entries: Json = {}
    for packing in packings:
        format = packing.format
        if formats.setdefault(format.name, format) != format:
            raise Error(f"the build would hold two formats called `{format.name}`; rename the one that is yours")
        entry = entries.setdefault(format.name, {"values": format.values, "bytes": format.block_bytes, "rows": {}})
        planes = []
        if packing.starts and (arrangement := arrange(format)):
            entry["spanBytes"] = arrangement.span // format.values * format.block_bytes
            entry["moves"] = [table.tolist() for table in moves(format)]
            places = zip(arrangement.planes, packing.starts, strict=False)
            planes = [[4 * start, 4 * plane.words(packing.width)] for plane, start in places]
        entry["rows"][str(packing.width)] = {"dtype": packing.stored[0], "length": packing.stored[1], "planes": planes}
    return entries

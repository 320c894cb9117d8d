"""Tuning tables: for one device and backend, the tiles that beat the rules' choice and give the same bits.

A table is `{"version": 1, "device": ..., "language": ..., "choices": {key: numbers}}`. deg ships some in `tables/`,
and `deg tune` writes the user's, whose entries win.
"""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import platformdirs

from deg.compiler.errors import BackendError
from deg.compiler.target import Target

VERSION = 1
VARIABLE = "DEG_TUNING_DIR"

Numbers = tuple[int, ...]


def users_table(target: Target) -> Path:
    folder = Path(os.environ.get(VARIABLE) or platformdirs.user_data_path("deg") / "tuning")
    return folder / f"{re.sub('[^a-z0-9]+', '-', target.name.lower()).strip('-')}.{target.language}.json"


def choices_for(target: Target) -> dict[str, Numbers]:
    if not target.name:
        return {}
    mine = users_table(target)
    return _read_once(Path(__file__).with_name("tables") / mine.name) | _read_once(mine)


def read(path: Path) -> dict[str, Numbers]:
    try:
        table = json.loads(path.read_text(encoding="utf-8-sig"))
        if table["version"] != VERSION:
            raise BackendError(f"{path} is a tuning table of version {table['version']}, and this deg reads {VERSION}")
        return {key: tuple(map(int, numbers)) for key, numbers in table["choices"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise BackendError(f"{path}: cannot read the tuning table: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BackendError(f"{path} is not a tuning table ({error}); delete it, and run `deg tune` again") from None


_read_once = cache(read)


def save(target: Target, choices: Mapping[str, Numbers]) -> Path:
    """Adds these choices to the user's table."""
    path = users_table(target)
    entries = [f"    {json.dumps(key)}: {json.dumps(one)}" for key, one in sorted({**read(path), **choices}.items())]
    head = json.dumps({"version": VERSION, "device": target.name, "language": target.language}, indent=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(head[:-2] + ',\n  "choices": {\n' + ",\n".join(entries) + "\n  }\n}\n", encoding="utf-8")
    draft.replace(path)
    _read_once.cache_clear()
    return path

"""hf-clm cache: list the token stores and what else is cached, and remove entries that no run is using."""

import argparse
import os
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from hf_clm.commands.flags import Parser
from hf_clm.config.files import SettingsFile
from hf_clm.data.store import cache_entries
from hf_clm.data.store.cache_entries import Entry, Kept
from hf_clm.data.store.location import cache_folder
from hf_clm.errors import RunError, UserError, raise_all, suggestion
from hf_clm.system import console, disk
from hf_clm.system.types import JsonObject

FORMAT_VERSION = 1
_ALL = "all"
_SHOWN_CHARACTERS = 16  # Of a name.
_SHORTEST_NAME = 4
_DAY = 24 * 3600


def command(argv: Sequence[str]) -> int:
    flags = _parser().parse_intermixed_args(argv)
    if flags.unused_days is not None and flags.remove and flags.remove != [_ALL]:
        raise UserError("--unused_days and names both choose what to remove. Give --remove all with --unused_days.")
    for name in flags.remove or []:
        if name != _ALL and os.path.isfile(name):
            raise UserError(f"--remove takes the names of entries, and {name} is a file. Give it before --remove.")
    cache_dir_in_file = _cache_dir_in(flags.file)
    cache = cache_folder(flags.cache_dir or cache_dir_in_file)
    entries = cache_entries.entries(cache)
    if flags.unused_days is not None:
        oldest_use = time.time() - flags.unused_days * _DAY
        entries = [entry for entry in entries if entry.last_used <= oldest_use and not entry.user]

    if flags.remove == [_ALL]:
        _remove(cache, entries, must_remove=False)
    elif flags.remove:
        _remove(cache, _named(entries, flags.remove, cache), must_remove=True)
    elif flags.json:
        console.say(disk.to_json(_as_json(cache, entries), indent=2))
    else:
        console.say(_as_table(cache, entries))
    return 0


def _parser() -> Parser:
    usage = "[FILE] [--cache_dir FOLDER] [--unused_days N] [--json | --remove NAME ...]"
    parser = Parser("cache", usage=usage, description=str(__doc__))
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="settings, of which only cache_dir is read")
    parser.add_argument("--cache_dir", "--cache-dir", metavar="FOLDER", help="as for a run; by default HF_HOME")
    parser.add_argument(
        "--unused_days", "--unused-days", type=_days, metavar="N", help="only the entries not used for so many days"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--json", action="store_true", help="print one JSON object")
    action.add_argument("--remove", nargs="+", metavar="NAME", help="entries, each by the start of its name, or all")
    return parser


def _days(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"must be a number of days, such as 30, not {text!r}")
    return float(text)


def _cache_dir_in(file: Path | None) -> str | None:
    if file is None:
        return None
    if not file.is_file():
        raise UserError(f"{file} is no settings file. Name a cache with --cache_dir, and entries with --remove.")
    cache_dir = SettingsFile.read(file).mapping(is_wanted=lambda key: key == "cache_dir").get("cache_dir")
    if not isinstance(cache_dir, str | None):
        raise UserError(f"{file}: cache_dir must be a path, not {cache_dir!r}.")
    return cache_dir


def _named(entries: list[Entry], names: list[str], cache: Path) -> list[Entry]:
    """Nothing is removed unless every name stands for one entry."""
    chosen = {}
    problems = []
    for name in names:
        matches = [entry for entry in entries if entry.name.startswith(name.lower())]
        if len(name) < _SHORTEST_NAME or len(matches) > 1:
            problems.append(f"{name!r} is too short to name one entry. Give more of its name, or `all` alone.")
        elif not matches:
            similar = suggestion(name, [entry.name[:_SHOWN_CHARACTERS] for entry in entries])
            problems.append(f"{cache} has no entry {name!r}.{similar or ' Without --remove, the entries are listed.'}")
        else:
            chosen[matches[0].folder] = matches[0]
    raise_all(problems)
    return list(chosen.values())


def _remove(cache: Path, entries: list[Entry], must_remove: bool) -> None:
    cache_entries.finish_removals(cache)
    removed = []
    failures = []
    for entry in entries:
        title = f"{entry.kind} {entry.name[:_SHOWN_CHARACTERS]}"
        try:
            cache_entries.remove(cache, entry)
        except Kept as reason:
            if must_remove:
                failures.append(f"the {title} is kept: {reason}.")
            else:
                console.say(f"Kept the {title}: {reason}.")
        except OSError as error:
            failures.append(f"the {title} cannot be removed: {error.filename or entry.folder}: {error.strerror}.")
        else:
            removed.append(entry)
            console.say(f"Removed the {title}, {console.size(entry.size)}.")
    console.say(f"Freed {console.size(sum(entry.size for entry in removed))} in {cache}.")
    if failures:
        raise RunError("\n".join(failures))


def _as_table(cache: Path, entries: list[Entry]) -> str:
    if not entries:
        return f"No entries in {cache}."
    rows = [("name", "kind", "size", "last use", "used for")]
    for entry in entries:
        last_use = "in use" if entry.user else f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        purposes = "; ".join(entry.purposes).replace("\n", "\\n")
        rows.append((entry.name[:_SHOWN_CHARACTERS], entry.kind, console.size(entry.size), last_use, purposes))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {size:>{widths[2]}}  {last_use:<{widths[3]}}  {purposes}".rstrip()
        for name, kind, size, last_use, purposes in rows
    ]
    total = console.size(sum(entry.size for entry in entries))
    return "\n".join([*lines, "", f"{total} in {cache}. To free some, add --remove NAME."])


def _as_json(cache: Path, entries: list[Entry]) -> JsonObject:
    listed = [
        {
            "name": entry.name,
            "kind": entry.kind,
            "folder": str(entry.folder),
            "bytes": entry.size,
            "last_used": datetime.fromtimestamp(entry.last_used, UTC).isoformat(timespec="seconds"),
            "in_use_by": entry.user,
            "used_for": entry.purposes,
        }
        for entry in entries
    ]
    return {"format_version": FORMAT_VERSION, "cache": str(cache), "entries": listed}

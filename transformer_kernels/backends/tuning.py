"""The files in which `transformer-kernels tune` stores what it found, one for each hardware."""

import dataclasses
import functools
import glob
import json
import os
import re
import uuid
import warnings
from pathlib import Path
from typing import Any

from . import hardware
from .triton import tiles
from .triton.tiles import Tile

FORMAT_VERSION = 1
FOLDER_VARIABLE = "TK_CACHE_DIR"

# Who is faster, "ours" or "torch", from each size on. The sizes rise, and the first is 0.
Winners = dict[int, str]


def winner_at(winners: Winners, size: int) -> str:
    return winners[max(start for start in winners if start <= size)]


def ours_from(winners: Winners) -> int | None:
    """The size from which our kernel wins at every size, if there is one."""
    least = None
    for start in reversed(winners):
        if winners[start] != "ours":
            break
        least = start
    return least


def winners_from(least: int | None) -> Winners:
    """The inverse of `ours_from`."""
    if least is None:
        return {0: "torch"}
    return {0: "torch", least: "ours"} if least else {0: "ours"}


@dataclasses.dataclass
class Tuning:
    hardware: str
    measured_with: dict[str, str] = dataclasses.field(default_factory=dict)  # only for people
    tiles: dict[str, dict[str, Tile]] = dataclasses.field(default_factory=dict)  # by kernel, case
    routes: dict[str, dict[str, Winners]] = dataclasses.field(default_factory=dict)  # by op, case


class Damaged(ValueError):
    """The file is not what the tuner writes."""


class Foreign(ValueError):
    """The file may be sound, but it is for other hardware or a later release."""


def folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(chosen))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "transformer_kernels")


def path_for(device_type: str, name: str) -> Path:
    return folder() / f"{device_type}-{'-'.join(re.findall('[a-z0-9]+', name.lower()))}.json"


def _object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Damaged(f"{where} must be an object, not {json.dumps(value):.40}")
    return value


def _tile(value: Any, where: str) -> Tile:
    fields = _object(value, where)
    if unknown := sorted(fields.keys() - Tile._fields):
        raise Damaged(f"{where} has the unknown field {unknown[0]!r}")
    if missing := [x for x in Tile._fields if x not in fields and x not in Tile._field_defaults]:
        raise Damaged(f"{where} lacks the field {missing[0]!r}")
    tile = Tile(**fields)
    if field := tile.impossible_field():
        raise Damaged(f"{where} cannot have {field} {json.dumps(fields[field]):.40}")
    return tile


def _winners(value: Any, where: str) -> Winners:
    for size, winner in _object(value, where).items():
        if not re.fullmatch("0|[1-9][0-9]{0,17}", size) or winner not in ("ours", "torch"):
            found = json.dumps({size: winner})
            raise Damaged(f'{where} must map sizes to "ours" or "torch", and has {found:.60}')
    if "0" not in value:
        raise Damaged(f"{where} must start at size 0")
    return {int(size): value[size] for size in sorted(value, key=int)}


def _parsed(document: Any, name: str) -> Tuning:
    fields = dict(_object(document, "its content"))
    version = fields.pop("format_version", None)
    if type(version) is not int or version < 1:
        raise Damaged(f"format_version must be a number from 1 on, not {json.dumps(version):.40}")
    if version > FORMAT_VERSION:
        raise Foreign(f"it has format version {version}, and this release reads {FORMAT_VERSION}")
    if unknown := sorted(fields.keys() - {x.name for x in dataclasses.fields(Tuning)}):
        raise Damaged(f"it has the unknown field {unknown[0]!r}")
    if not isinstance(fields.get("hardware"), str):
        raise Damaged("it does not name its hardware")
    if fields["hardware"] != name:
        raise Foreign(f"it is for {fields['hardware']!r}, and this is {name!r}")

    tuning = Tuning(name, _object(fields.get("measured_with", {}), "measured_with"))
    for kernel, cases in _object(fields.get("tiles", {}), "tiles").items():
        # An earlier release may have had other kernels and cases, whose tiles had other fields.
        known = {case for table in tiles.TABLES.get(kernel, {}).values() for case in table}
        for case, value in _object(cases, f"tiles of {kernel}").items():
            if case in known:
                tile = _tile(value, f"the tile for {kernel} {case}")
                tuning.tiles.setdefault(kernel, {})[case] = tile
    for op, cases in _object(fields.get("routes", {}), "routes").items():
        tuning.routes[op] = {
            case: _winners(value, f"the route for {op} {case}")
            for case, value in _object(cases, f"routes of {op}").items()
        }
    return tuning


def read(path: Path, name: str) -> Tuning:
    """`name` is that of the hardware that the file must be for."""
    content = path.read_bytes()
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"it is not JSON ({error})") from None
    return _parsed(document, name)


def write(path: Path, tuning: Tuning) -> None:
    """A reader, or a run that is killed, finds either the old file or the new one, whole."""
    named_tiles = {
        kernel: {case: tile.named_fields() for case, tile in cases.items()}
        for kernel, cases in tuning.tiles.items()
    }
    document = {"format_version": FORMAT_VERSION, **vars(tuning), "tiles": named_tiles}
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w") as file:
            file.write(tiles.as_text(document))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@dataclasses.dataclass
class Stored:
    """What the cache folder holds for one device. `tuning` is empty unless the file is in use."""

    tuning: Tuning
    path: Path | None = None
    fault: str | None = None  # why the file is ignored


def _has_files(device_type: str) -> bool:
    """Most users have none, and then the hardware is not even asked for its name."""
    return bool(glob.glob(f"{device_type}-*.json", root_dir=folder()))


@functools.cache
def _stored(path: Path, name: str) -> Stored:
    """Cards of one kind share a file, which is read, and warned of, once."""
    try:
        return Stored(read(path, name), path)
    except FileNotFoundError:
        return Stored(Tuning(name))
    except (Damaged, Foreign, OSError) as error:
        message = (
            f"transformer_kernels ignores {path} and runs on its defaults: {error}. "
            "Delete the file, and run `transformer-kernels tune` for a new one."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return Stored(Tuning(name), path, str(error))


@functools.cache
def for_cpu() -> Stored:
    if not _has_files("cpu"):
        return Stored(Tuning(""))
    name = hardware.cpu_name()
    return _stored(path_for("cpu", name), name)


@functools.cache
def for_gpu(device_index: int) -> Stored:
    """It is read on the first call for that device, since a card's name needs CUDA."""
    if not _has_files("cuda"):
        return Stored(Tuning(""))
    name = hardware.gpu_name(device_index)
    return _stored(path_for("cuda", name), name)

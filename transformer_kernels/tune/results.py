"""Saves each finished case, in the user's file and for maintainers in the package's tables."""

import json
import tempfile
from pathlib import Path

import torch

from ..backends import tuning
from ..backends.triton import tiles
from ..bench import machine
from ..functional import routing
from .outcome import Outcome
from .route_cases import cases_of
from .target import Target


class Results:
    def __init__(self, target: Target, output: Path | None) -> None:
        self._target, self._is_in_cache = target, output is None
        # Saving replaces the file, which must not happen to a link or to a device.
        self.path = (output or tuning.path_for(target.device_type, target.name)).resolve()
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"{self.path} is not a regular file: name another --output")
        self.found = self._read()

    def make_folder(self) -> None:
        """It raises now, and not after the first case, if the file cannot be written."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.path.parent).close()

    def _read(self) -> tuning.Tuning:
        try:
            return tuning.read(self.path, self._target.name)
        except FileNotFoundError:
            pass
        except (tuning.Damaged, tuning.Foreign) as error:
            # A file that the user named, or that is sound for others, may be worth keeping.
            is_ours = self._is_in_cache and isinstance(error, tuning.Damaged)
            if not is_ours and self.path.stat().st_size:
                raise ValueError(
                    f"{self.path} is left as it is: {error}. Delete it, or name another --output"
                ) from None
        return tuning.Tuning(self._target.name)

    def names(self) -> set[str]:
        """Of the cases that the file has."""
        tile_names = {f"{kernel} {case}" for kernel, x in self.found.tiles.items() for case in x}
        return tile_names | {
            f"route {op} {case}" for op, x in self.found.routes.items() for case in x
        }

    def add(self, outcome: Outcome) -> None:
        latest = self._read()  # another run may have added cases of its own
        if outcome.tile:
            entry, tile = outcome.tile
            latest.tiles.setdefault(entry.kernel, {})[entry.case] = tile
        if outcome.route:
            case, winners = outcome.route
            latest.routes.setdefault(case.op, {})[case.case] = winners
        latest.measured_with = machine.versions() | {"threads": str(torch.get_num_threads())}
        tuning.write(self.path, latest)
        self.found.tiles, self.found.routes = latest.tiles, latest.routes


def ship(found: tuning.Tuning, architecture: int) -> None:
    """Writes tiles.json and routes.json, with these results as that architecture's."""
    tables = json.loads(tiles.PATH.read_text())
    for kernel, by_architecture in tables.items():
        # A new architecture gets a whole table, which starts as the one that it ran on.
        if shipped := tiles.table_for(kernel, architecture):
            table = shipped | found.tiles.get(kernel, {})
            by_architecture[str(architecture)] = {k: x.named_fields() for k, x in table.items()}
    tiles.PATH.write_text(tiles.as_text(tables))

    routes = json.loads(routing.ROUTES_PATH.read_text())
    for _, op, case in cases_of(architecture):
        if winners := found.routes.get(op, {}).get(case):
            own = routes.setdefault(str(architecture), {}).setdefault(op, {})
            own[case] = tuning.ours_from(winners)
    routing.ROUTES_PATH.write_text(json.dumps(routes, indent=2) + "\n")

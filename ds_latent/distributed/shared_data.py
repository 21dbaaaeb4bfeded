"""One rank of each host reads the data, and the others map what it read."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO

from ds_latent.data.mapped import MappedProblems, write_problems
from ds_latent.data.training_data import TrainingData
from ds_latent.distributed.world import World


def read_once_a_host(
    world: World, request: object, read: Callable[[], TrainingData]
) -> TrainingData:
    """Ranks share only if they ask for the same, in the same folder."""
    # Containers may have one host name, and temporary folders of their own.
    scratch = Path(tempfile.gettempdir()).stat()
    seats = world.gather(
        (world.hosts[world.rank], scratch.st_dev, scratch.st_ino, Path.cwd(), request)
    )
    reader = seats.index(seats[world.rank])
    guests = [
        rank != reader == world.rank and seat == seats[reader] for rank, seat in enumerate(seats)
    ]
    own = world.each(lambda: read() if reader == world.rank else None)
    with tempfile.NamedTemporaryFile(prefix="ds-latent-") as file:
        offer = world.each(lambda: _mapped(own, file) if own and any(guests) else None)
        given = world.exchange([offer if is_guest else None for is_guest in guests])[reader]
        # The file may go once all have mapped it.
        world.any(False)
    data = own or given
    assert data
    return data


def _mapped(data: TrainingData, file: IO[bytes]) -> TrainingData:
    spans = write_problems(data.whole, file)
    trained = spans[[problem.index for problem in data.train]]
    whole, train = (MappedProblems(file.name, rows) for rows in (spans, trained))
    mapped = replace(data, whole=whole, train=train)
    # What this rank works out anyway, the others need not.
    known = ("fingerprints", "hashes") if data.val else ("fingerprints",)
    vars(mapped).update({name: getattr(data, name) for name in known})
    return mapped

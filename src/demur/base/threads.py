"""Tuning torch's threads, for the command alone: a library must not change its host's."""

from demur.base import environment

_SPINS = 1000


def wait_without_spinning() -> None:
    """An idle OpenMP thread spins for milliseconds. Where another program is busy, it takes the
    core from the very thread that it waits for. This must come before torch is imported."""
    if environment.text("OMP_WAIT_POLICY") is None:
        environment.set_default("GOMP_SPINCOUNT", str(_SPINS))

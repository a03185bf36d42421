"""Progress, on stderr."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from demur.base.messages import say, shows_notes, warn
from demur.base.text import duration, printable

SECONDS_TO_FIRST_LINE = 3
SECONDS_BETWEEN_LINES = 20
LONG_SECONDS = 3600


@contextmanager
def progress(
    title: str, total: int, done: int = 0, if_long: str = ""
) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. A terminal gets a bar; a log gets a line now and then.

    Work of over an hour says so in its first seconds, with the advice `if_long`.
    """
    has_bar = sys.stderr.isatty() and shows_notes()
    start, before, due, warned = math.inf, done, math.inf, False

    def advance(count: int) -> None:
        nonlocal start, before, due, done, warned
        done += count
        move_bar(count)
        now = time.monotonic()
        if start == math.inf:  # the first piece of work pays for warming up, so is not timed
            start, before, due = now, done, now + SECONDS_TO_FIRST_LINE
        elif now >= due and before < done < total:
            left = (now - start) * (total - done) / (done - before)
            if left > LONG_SECONDS and not warned:
                warn(f"{title} will take about {duration(left)} on this machine. {if_long}".strip())
                warned = True
            if not has_bar:
                say(f"{title}: {done}/{total}, about {duration(left)} left")
            due = now + SECONDS_BETWEEN_LINES

    with _bar(title, total, done) if has_bar else nullcontext(lambda count: None) as move_bar:
        yield advance


@contextmanager
def _bar(title: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task(printable(title), total=total, completed=done)
        yield lambda count: bar.advance(task, count)

"""Metrics of each epoch, as JSONL and for TensorBoard."""

import json
from typing import Any

from demur.base.errors import require
from demur.base.files import write_text
from demur.training import distributed


class History:
    def __init__(self, log: str | None = None, tensorboard: str | None = None) -> None:
        is_first = distributed.rank() == 0
        self.log = log if is_first else None
        self.board = None
        self.epochs: list[dict[str, Any]] = []
        if tensorboard is not None and is_first:
            self.board = require("torch.utils.tensorboard", "tensorboard").SummaryWriter(
                tensorboard
            )

    def add(self, record: dict[str, Any]) -> None:
        self.epochs.append(record)
        self.write()
        if self.board is not None:
            for name, value in record.items():
                if name not in ("stage", "epoch"):
                    self.board.add_scalar(f"stage{record['stage']}/{name}", value, record["epoch"])
            self.board.flush()

    def write(self) -> None:
        # Written whole, so that a resumed run neither repeats nor loses an epoch.
        if self.log is not None:
            write_text(self.log, "".join(json.dumps(epoch) + "\n" for epoch in self.epochs))

    def close(self) -> None:
        if self.board is not None:
            self.board.close()

"""The options of the commands that start a server."""

from pathlib import Path
from typing import Annotated

import typer

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port.")]
KeyFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Holds the key that requests must send. Or $DEMUR_KEY."),
]
NoKey = Annotated[
    bool, typer.Option("--no-key", help="Let anyone who reaches --host use the server.")
]
AllowHost = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A name to answer to, such as a proxy's. Repeatable."),
]

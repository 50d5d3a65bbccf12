"""Flags that several commands take. A flag that is left out falls back on its variable."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Source = Annotated[
    str | None,
    Argument(
        metavar="[SOURCE]",
        help="A model repository, a model's or a checkpoint's folder, or a Hugging Face id. "
        "[default: models]",
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        help="auto, float32, bfloat16, float16 or int16, for one text model. "
        "[default: its model.yaml's, or auto]"
    ),
]
Host = Annotated[str | None, Option(help="The address to listen on. [default: 127.0.0.1]")]
Port = Annotated[int | None, Option(help="The gateway's port. [default: 8000]")]
FlowerPort = Annotated[int | None, Option("--flower-port", help="Flower's port. [default: 5555]")]
StateDir = Annotated[
    Path | None, Option(help="Where queues and history are kept. [default: .celeriac]")
]
RedisUrl = Annotated[
    str | None, Option(help="redis://, rediss:// or sentinel://. [default: the state folder's own]")
]
Durability = Annotated[
    str | None,
    Option(
        metavar="process|disk|replica",
        help="What an accepted job survives: any process's death, a power cut (on the private "
        "Redis), or a failover (on your own). [default: process]",
    ),
]
DatabaseUrl = Annotated[
    str | None, Option(help="postgresql:// or sqlite:///. [default: in the state folder]")
]
MemoryBudget = Annotated[
    str | None,
    Option(help="For models that share processes, such as 4GiB. [default: half the memory]"),
]
Reload = Annotated[
    bool, Option("--reload", help="Follow changes in the repository, as SIGHUP does once.")
]
AllowAnonymous = Annotated[
    bool, Option("--allow-anonymous", help="Listen beyond loopback with no API key and no login.")
]
Models = Annotated[str | None, Option(help="Serve only these, separated by commas.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

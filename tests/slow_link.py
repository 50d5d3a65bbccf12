"""A link to a port on loopback that delays what it carries, and can limit its rate.

python -m tests.slow_link PORT TARGET_FILE ROUND_TRIP_S BYTES_PER_S
"""

import asyncio
import math
import sys
from pathlib import Path

import redis

from tests.harness import ROOT, eventually, free_port


def start_slow_link(stack, round_trip_s=0.0, bytes_per_s=math.inf, target_file=None):
    """Gives a URL that reaches the stack's Redis through it.

    Each new connection goes to the port that is in `target_file` then.
    """
    port, target = free_port(), stack.redis.connection_pool.connection_kwargs["port"]
    if target_file is None:
        target_file = stack.folder / f"link-{port}"
        target_file.write_text(str(target))
    command = [sys.executable, "-m", __name__, port, target_file, round_trip_s, bytes_per_s]
    stack.start("link", command, PYTHONPATH=str(ROOT))
    url = stack.redis_url.replace(f":{target}/", f":{port}/")
    eventually(redis.Redis.from_url(url).ping)
    return url


async def _carry(reader, writer, delay_s, bytes_per_s):
    loop = asyncio.get_running_loop()
    try:
        while data := await reader.read(2**16):
            loop.call_later(delay_s, lambda data=data: writer.is_closing() or writer.write(data))
            await asyncio.sleep(len(data) / bytes_per_s)
    except ConnectionError:
        pass
    loop.call_later(delay_s, writer.close)


async def _serve(port, target_file, round_trip_s, bytes_per_s):
    async def connect(reader, writer):
        target = int(target_file.read_text())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
        # All of the delay is on the way there: timers count whole milliseconds.
        await asyncio.gather(
            _carry(reader, far_writer, round_trip_s, bytes_per_s),
            _carry(far_reader, writer, 0, bytes_per_s),
        )

    await (await asyncio.start_server(connect, "127.0.0.1", int(port))).serve_forever()


if __name__ == "__main__":
    port, target_file, *limits = sys.argv[1:]
    asyncio.run(_serve(port, Path(target_file), *map(float, limits)))

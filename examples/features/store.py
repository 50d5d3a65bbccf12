"""A mock feature store on loopback. It answers after 250 ms, and for customer 0 after a minute."""

import asyncio
import random
import sys

import uvloop
from aiohttp import web


async def features(request):
    customer = int(request.query["customer"])
    await asyncio.sleep(0.25 if customer else 60)
    rng = random.Random(customer)
    return web.json_response([round(rng.gauss(), 3) for _ in range(8)])


app = web.Application()
app.router.add_get("/features", features)
port = int(sys.argv[1]) if sys.argv[1:] else 8100
web.run_app(app, host="127.0.0.1", port=port, backlog=1024, loop=uvloop.new_event_loop())

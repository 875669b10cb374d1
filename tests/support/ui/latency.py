"""A slow network on loopback. Chromium's own throttling would leave WebSockets alone."""

import asyncio
import random
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class SlowNetwork:
    """A TCP proxy to `address`. Its attributes may be changed while it runs."""

    def __init__(self, address, round_trip_seconds):
        self.round_trip_seconds = round_trip_seconds
        self.jitter_seconds = 0  # Up to this much more each way, so that one connection overtakes another.
        self.address = None
        self._target = urlsplit(address)
        self._random = random.Random(0)

    async def serve(self, listening, stop):
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{self._target.path}"
        listening.set()
        await asyncio.to_thread(stop.wait)
        server.close()

    async def _connect(self, browser_reader, browser_writer):
        with suppress(OSError, asyncio.CancelledError):
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._target.port)
            await asyncio.gather(self._relay(browser_reader, server_writer), self._relay(server_reader, browser_writer))
        browser_writer.close()

    async def _relay(self, reader, writer):
        clock = asyncio.get_running_loop().time
        chunks = asyncio.Queue()

        async def receive():
            with suppress(OSError):
                while chunk := await reader.read(2**16):
                    delay = self.round_trip_seconds / 2 + self._random.uniform(0, self.jitter_seconds)
                    chunks.put_nowait((clock() + delay, chunk))
            chunks.put_nowait(None)

        async def deliver():
            while delayed := await chunks.get():
                due, chunk = delayed
                await asyncio.sleep(due - clock())
                if not writer.is_closing():
                    writer.write(chunk)
            writer.close()

        await asyncio.gather(receive(), deliver())


@contextmanager
def slow_network(address, round_trip_seconds=0.1):
    network = SlowNetwork(address, round_trip_seconds)
    listening = threading.Event()
    stop = threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(network.serve(listening, stop)))
    thread.start()
    listening.wait()
    try:
        yield network
    finally:
        stop.set()
        thread.join()

"""An HTTP proxy on loopback. It tunnels to loopback only, and can refuse, ask for a password or be slow."""

import base64
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from queue import SimpleQueue

VARIABLES = [spell(f"{name}_proxy") for name in ("http", "https", "all", "no") for spell in (str.lower, str.upper)]


def name_proxy(monkeypatch, **variables):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


class Line:
    """One direction of a link. Its connections share one queue with no end, as behind a modem with a large buffer."""

    def __init__(self, bits_per_second, delay):
        self.rate, self.delay, self.free_at, self.lock = bits_per_second / 8, delay, 0.0, threading.Lock()
        self.bytes = 0

    def carry(self, source, target, window):
        """`window` is how many pieces of one connection may be under way."""
        pieces, room = SimpleQueue(), threading.Semaphore(window)
        threading.Thread(target=self._deliver, args=(pieces, room, target), daemon=True).start()
        with suppress(OSError):
            while room.acquire() and (piece := source.recv(16384)):
                with self.lock:
                    self.free_at = max(self.free_at, time.monotonic()) + len(piece) / self.rate
                    self.bytes += len(piece)
                    pieces.put((self.free_at + self.delay, piece))
        pieces.put(None)
        for _ in range(window - 1):
            room.acquire()

    def _deliver(self, pieces, room, target):
        for due, piece in iter(pieces.get, None):
            time.sleep(max(0, due - time.monotonic()))
            with suppress(OSError):
                target.sendall(piece)
            room.release()
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)


class _Tunnel(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        proxy, head = self.server, []
        while line := self.rfile.readline().strip():
            head.append(line.decode())
        proxy.asked.append(target := head[0].split()[1])
        if proxy.login and not any(line.endswith(base64.b64encode(proxy.login.encode()).decode()) for line in head):
            return self.answer("407 Proxy Authentication Required")
        if target not in proxy.allowed:
            return self.answer("403 Forbidden")
        try:
            far = socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2])))
        except OSError:
            return self.answer("503 Service Unavailable")
        with far:
            self.answer("200 Connection established")
            back = threading.Thread(target=proxy.down.carry, args=(far, self.request, proxy.window), daemon=True)
            back.start()
            proxy.up.carry(self.request, far, proxy.window)
            back.join()

    def answer(self, status):
        self.wfile.write(f"HTTP/1.1 {status}\r\n\r\n".encode())


@contextmanager
def running_proxy(allowed=(), login=None, bits_per_second=float("inf"), round_trip=0.0, window=32):
    """Each HOST:PORT in `allowed` leads to that port on loopback. Everything else is refused."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Tunnel) as proxy:
        proxy.daemon_threads, proxy.block_on_close = True, False
        proxy.allowed, proxy.login, proxy.asked, proxy.window = allowed, login, [], window
        proxy.up, proxy.down = Line(bits_per_second, round_trip / 2), Line(bits_per_second, round_trip / 2)
        proxy.address = f"127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()

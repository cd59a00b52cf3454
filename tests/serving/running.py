"""A real server on loopback, in a thread."""

import base64
import threading
from contextlib import contextmanager

from fedaim.serving.app import make_app
from fedaim.serving.gate import Limits
from fedaim.serving.listening import address_of, listen, web_server

TOKEN = "a-token-for-these-tests"
QUESTION = "What colour is the circle?"


@contextmanager
def serving(model, token=None, **limits):
    server = web_server(make_app(model, "clinic", Limits(**limits), token))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        address = address_of(listener)
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def message(text, *urls):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [{"type": "text", "text": text}, *images]}

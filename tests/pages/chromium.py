"""Drives headless Chromium over the DevTools protocol, through a pipe, so that no port is opened."""

import base64
import json
import os
import shutil
import subprocess
from itertools import count

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
# Chromium takes its orders on descriptor 3, and answers on 4.
THROUGH_PIPES = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null'


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    assert found, f"These tests need {names[0]} on the PATH. On Debian: apt install chromium poppler-utils"
    return found


class Chromium:
    def __init__(self, profile):
        command = [program("chromium", "chromium-browser", "google-chrome"), "--headless", "--disable-sync"]
        command += [*QUIET.split(), "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        command += ["--no-sandbox"] * (os.geteuid() == 0)  # it refuses to start as root otherwise
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(["sh", "-c", THROUGH_PIPES, "sh", *command], **pipes)
        self._ids, self._unread, self._session = count(1), b"", {}
        tab = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **tab, flatten=True)

    def close(self):
        self._process.stdin.close()  # it ends when its pipe does
        try:
            self._process.wait(20)
        finally:
            self._process.kill()

    def open(self, page, width):
        self._call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self._call("Emulation.setScrollbarsHidden", hidden=True)
        assert "errorText" not in self._call("Page.navigate", url=page.as_uri())
        self.value("new Promise(done => document.readyState == 'complete' ? done() : onload = () => done())")

    def value(self, script):
        answer = self._call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot", captureBeyondViewport=True)["data"])

    def printed(self):
        """On A4, as a PDF."""
        return base64.b64decode(self._call("Page.printToPDF", paperWidth=8.27, paperHeight=11.69)["data"])

    def _call(self, method, **params):
        order = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(order).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._receive()).get("id") != order["id"]:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "Chromium has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


def sheets_of(pdf):
    """The text of each printed sheet."""
    text = subprocess.run([program("pdftotext"), "-layout", "-", "-"], input=pdf, capture_output=True, check=True)
    return [" ".join(sheet.split()) for sheet in text.stdout.decode().split("\f")[:-1]]

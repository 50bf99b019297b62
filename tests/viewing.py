"""Runs `tracemill view` for a test, and asks it for pages."""

import html
import re
import subprocess
import urllib.request
from contextlib import contextmanager
from urllib.error import HTTPError

from support import SCRIPTS, needs_module


class Viewer:
    def __init__(self, process):
        self.process, self.address = process, process.stdout.readline().strip()
        assert self.address, process.stderr.read()
        self.origin = self.address.partition("/?")[0]
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )

    def ask(self, path, body=None, **headers):
        """The status and the text of an answer."""
        request = urllib.request.Request(self.origin + path.partition("#")[0], body, headers)
        try:
            with self._opener.open(request, timeout=120) as answer:
                return answer.status, answer.read().decode(errors="replace")
        except HTTPError as error:
            return error.code, error.read().decode()

    def enter(self):
        self.page(self.address.removeprefix(self.origin))
        return self

    def page(self, path):
        status, text = self.ask(path, **{"X-Wait": "folder runs"})
        assert status == 200, (path, text[-1500:])
        return text


@contextmanager
def viewing(out, *flags, browse=False):
    needs_module("starlette"), needs_module("uvicorn"), needs_module("matplotlib")
    command = [SCRIPTS / "tracemill", "view", out, *([] if browse else ["--no-browser"]), *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Viewer(process)
        finally:
            process.terminate()
            complaints = process.communicate()[1]
            assert "Traceback" not in complaints, complaints


def links(page, start=""):
    return [html.unescape(link) for link in re.findall(rf'<a [^>]*href="({re.escape(start)}[^"]*)"', page)]


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())

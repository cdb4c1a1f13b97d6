"""One server on loopback that stands for the Hub and for each tracker, and keeps every request."""

import json
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from support import detaudit

# Programs put this into all that they upload.
SECRET = "two-step-checkpoint"


class Received(NamedTuple):
    method: str
    path: str
    body: bytes


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.received.append(Received(self.command, self.path, body))
        asked = f"{self.command} {self.path} {body.decode(errors='replace')}"
        reply = next((reply for words, reply in self.server.replies.items() if words in asked), None)
        status = 404 if reply is None else 200
        reply = {"error_code": "RESOURCE_DOES_NOT_EXIST"} if reply is None else reply
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", '"1"')
        self.send_header("X-Repo-Commit", "c" * 40)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


class Services(ThreadingHTTPServer):
    """A request gets the first of `replies` whose key is in its method, path and body."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received = []
        self.replies = {}
        self.work = folder / "work"
        self.work.mkdir()
        self._home = folder / "home"
        self._home.mkdir()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def variables(self):
        """Each library gets this server and no telemetry. It is also the proxy, so no other host is reached."""
        proxies = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
        return {
            **dict.fromkeys(proxies, self.url),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
            "HOME": str(self._home),
            "DO_NOT_TRACK": "1",
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self._home / "huggingface"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_TOKEN": "hf_mock",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": self.url,
            "WANDB_API_KEY": "a" * 40,
            "WANDB_BASE_URL": self.url,
            "WANDB_ERROR_REPORTING": "false",
            "COMET_API_KEY": "mock",
            "COMET_AUTO_LOG_ENV_CLOUD": "false",
            "COMET_ERROR_TRACKING_ENABLE": "false",
            "COMET_INTERNAL_REPORTING": "false",
            "COMET_URL_OVERRIDE": f"{self.url}/clientlib/",
        }

    def command(self, command, text, *flags, **variables):
        (self.work / "train.py").write_text(textwrap.dedent(text))
        runs = [] if command == "record" else ["--runs", "2"]
        return detaudit(self.work, command, *runs, *flags, "train.py", **self.variables() | variables)

    def saw(self, words):
        return any(words in f"{method} {path} {body}" for method, path, body in self.received)

    def files(self):
        """What the audit has left in the user's folder."""
        return {path.name for path in self.work.iterdir()} - {"train.py", "report.json", "tmp"}

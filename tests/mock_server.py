"""A scriptable model server on loopback that speaks both the OpenAI and the Ollama API.

    with MockServer([Status(429, retry_after=0), "hello"], then=lambda body: "...") as server:
        search("CartPole-v1", model="openai:mock", base_url=server.url)
    server.requests  # the body of every chat request

Each request takes the next step of the script, and after that `then`. A step is the reply's text, None for null
content, one of the classes below, or a function from the request's body to a step.
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Text:
    content: object
    cut_off: bool = False
    prompt_tokens: int | None = None  # default: a third of the prompt's characters
    completion_tokens: int = 10


@dataclass
class Status:
    code: int
    message: str = "refused"
    retry_after: object = None


@dataclass
class Raw:
    """Any body."""

    body: str
    code: int = 200


@dataclass
class Hang:
    """No answer until the server stops; with `trickle`, a space now and then."""

    trickle: bool = False


class Drop:
    """The connection is closed without an answer."""


def vector_reply(params, reason="scripted"):
    return json.dumps({"params": list(params), "reason": reason})


class MockServer:
    def __init__(self, script=(), then=None, card=None, port=0):
        """`card` answers /v1/models and /api/show."""
        self.script, self.then, self.card = list(script), then, card
        self.requests, self.headers = [], []
        self.stopping = threading.Event()
        self._lock = threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._http.mock = self
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self._http.shutdown()
        self._http.server_close()

    def next_step(self, body, headers):
        with self._lock:
            self.requests.append(body)
            self.headers.append(headers)
            step = self.script.pop(0) if self.script else self.then
        return step(body) if callable(step) else step


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        card = self.server.mock.card
        known = card is not None and self.path in ("/v1/models", "/api/show")
        self.answer(200 if known else 404, json.dumps(card if known else {"error": "not found"}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with suppress(ConnectionError):  # the client gave up, or was killed
            if self.path in ("/v1/chat/completions", "/api/chat"):
                self.perform(self.server.mock.next_step(body, self.headers), body)
            else:
                self.do_GET()

    def perform(self, step, body):
        match step:
            case Status(code, message, retry_after):
                self.answer(code, json.dumps({"error": {"message": message}}), retry_after)
            case Raw(text, code):
                self.answer(code, text)
            case Hang(trickle):
                if trickle:
                    self.send_response(200)
                    self.end_headers()
                while not self.server.mock.stopping.wait(0.02):
                    self.wfile.write(b" " * trickle)
            case Drop():
                pass
            case _:
                self.answer(200, json.dumps(self.completion(step if isinstance(step, Text) else Text(step), body)))

    def completion(self, text, body):
        message = {"role": "assistant", "content": text.content}
        reason = "length" if text.cut_off else "stop"
        read, written = text.prompt_tokens or len(json.dumps(body["messages"])) // 3, text.completion_tokens
        if self.path == "/api/chat":
            return {"message": message, "done_reason": reason, "prompt_eval_count": read, "eval_count": written}
        usage = {"prompt_tokens": read, "completion_tokens": written}
        return {"choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": usage}

    def answer(self, code, text, retry_after=None):
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text.encode())))
        if retry_after is not None:
            self.send_header("Retry-After", str(retry_after))
        self.end_headers()
        self.wfile.write(text.encode())

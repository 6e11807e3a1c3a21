"""A server that speaks the four wire protocols, with the scripted model behind them.

    python -m tests.curation.server --host 127.0.0.1 --port 8000 --latency 0.5

The base URL is http://HOST:PORT/v1, or http://HOST:PORT for `provider: anthropic`. GET /stats counts the
requests. It needs only the standard library and scripted.py.
"""

import argparse
import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import scripted


@dataclass
class Raw:
    """A whole HTTP response, for faults. A status of 0 drops the connection."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


class Call:
    def __init__(self, path, headers, body):
        self.path, self.headers, self.body, self.arrived = path, headers, body, time.monotonic()
        if path == "/v1/responses":
            self.protocol, self.schema = "openai", body["text"]["format"]["schema"]
        elif path == "/v1/messages":
            self.protocol, self.schema = "anthropic", body["output_config"]["format"]["schema"]
        elif path == "/v1/chat/completions" and "tools" in body:
            self.protocol, self.schema = "openrouter", body["tools"][0]["function"]["parameters"]
        elif path == "/v1/chat/completions":
            self.protocol, self.schema = "compatible", body["response_format"]["json_schema"]["schema"]
        else:
            raise LookupError(path)
        (message,) = body["input" if self.protocol == "openai" else "messages"]
        self.prompt = message["content"]
        self.payload = json.loads(self.prompt.rpartition("\n")[2])
        self.answer = scripted.task_of(self.schema)
        self.task = self.answer.__name__
        self.tokens = 0

    @property
    def key(self):
        return self.body["model"], self.prompt

    def envelope(self, text):
        """A successful response that carries `text`."""
        read, written, model = len(self.prompt) // 4, len(text) // 4, self.body["model"]
        self.tokens = read + written
        usage = {"input_tokens": read, "output_tokens": written}
        if self.protocol == "openai":
            message = {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": text}],
            }
            output = [{"type": "reasoning", "summary": []}, message]
            return {"model": model, "status": "completed", "error": None, "output": output, "usage": usage}
        if self.protocol == "anthropic":
            content = [{"type": "thinking", "thinking": "", "signature": ""}, {"type": "text", "text": text}]
            return {"model": model, "stop_reason": "end_turn", "content": content, "usage": usage}
        body = {"model": model, "usage": {"prompt_tokens": read, "completion_tokens": written}}
        if self.protocol == "compatible":
            return {**body, "choices": [{"finish_reason": "stop", "message": {"content": text}}]}
        function = {"name": self.body["tools"][0]["function"]["name"], "arguments": text}
        message = {"content": None, "tool_calls": [{"type": "function", "function": function}]}
        served = {"provider": "Amazon Bedrock", "model": model, "selected": True}
        if self.headers.get("x-openrouter-metadata") == "enabled":
            body["openrouter_metadata"] = {"endpoints": {"available": [served]}}
        return {**body, "choices": [{"finish_reason": "tool_calls", "message": message}]}


class Server(ThreadingHTTPServer):
    """`hook(call)` may return a Raw response, the model's text or JSON value, or None for the script."""

    request_queue_size = 256

    def __init__(self, host="127.0.0.1", port=0, hook=None):
        super().__init__((host, port), _Handler)
        self.hook, self.calls = hook, []
        self.url = f"http://{host}:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def respond(self, call):
        self.calls.append(call)
        answer = self.hook(call) if self.hook else None
        if isinstance(answer, Raw):
            return answer
        answer = call.answer(call.payload) if answer is None else answer
        return Raw(200, call.envelope(answer if isinstance(answer, str) else json.dumps(answer)))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a client was killed
            super().handle()

    def do_GET(self):
        calls = self.server.calls
        self._send(Raw(200, {"calls": len(calls), "distinct": len({call.key for call in calls})}))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        try:
            call = Call(self.path, {k.lower(): v for k, v in self.headers.items()}, json.loads(body))
        except (LookupError, ValueError) as error:
            self._send(Raw(400, {"error": {"message": f"bad request: {error!r}"}}))
        else:
            self._send(self.server.respond(call))

    def _send(self, raw):
        if not raw.status:
            self.close_connection = True
            return
        is_text = isinstance(raw.body, str)
        data = (raw.body if is_text else json.dumps(raw.body)).encode()
        self.send_response(raw.status)
        kind = "text/html" if is_text else "application/json"
        for name, value in {"content-type": kind, "content-length": len(data), **raw.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def flawed(rate):
    """A hook under which this share of the drafts fails a gate."""
    return lambda call: (
        scripted.sometimes_flawed(call.payload, rate) if call.task == "sentence_pair" else None
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--latency", type=float, default=0, help="seconds before each reply")
    parser.add_argument("--flaws", type=float, default=0.25, help="the share of drafts that fail a gate")
    arguments = parser.parse_args()

    def hook(call):
        time.sleep(arguments.latency)
        return flawed(arguments.flaws)(call)

    server = Server(arguments.host, arguments.port, hook)
    print(server.url, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()

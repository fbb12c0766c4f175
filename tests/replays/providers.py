"""A loopback server that imitates the chat APIs of OpenAI and Anthropic, and rewords its calls."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sume_client.overrides.demo.model import Rewording
from tests.scenarios.graph.contenders import TOOL
from tests.scenarios.graph.models import CUP


class ProviderStub(ThreadingHTTPServer):
    """Calls the paid tool after a user's text, and says "Done." after a tool's result."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: The JSON body of each request.
        self.requests = []
        self.reword = Rewording()


@contextmanager
def serve_providers():
    with ProviderStub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        last = body["messages"][-1]
        has_result = last["role"] == "tool" or "tool_result" in json.dumps(last)
        arguments = None if has_result else {"instruction": self.server.reword(CUP.subject)}
        whole, events = (_anthropic if self.path.endswith("/messages") else _openai)(arguments)
        if body.get("stream"):
            self._send("text/event-stream", "".join(map(_server_sent_event, events)))
        else:
            self._send("application/json", json.dumps(whole))

    def _send(self, content_type, text):
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def _server_sent_event(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _pieces(arguments):
    text = json.dumps(arguments)
    return [text[start : start + 20] for start in range(0, len(text), 20)]


def _openai(arguments):
    """Return a whole reply, and the same reply as stream events."""
    if arguments:
        call = {"id": f"call_{uuid.uuid4().hex}", "type": "function"}
        function = {"name": TOOL, "arguments": json.dumps(arguments)}
        message = {"content": None, "tool_calls": [call | {"function": function}]}
        parts = [call | {"function": {"name": TOOL, "arguments": ""}}]
        parts += [{"function": {"arguments": piece}} for piece in _pieces(arguments)]
        deltas = [{"tool_calls": [{"index": 0, **part}]} for part in parts]
    else:
        message, deltas = {"content": "Done."}, [{"content": "Do"}, {"content": "ne."}]
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": 0, "model": "stub"}
    role, end = {"role": "assistant"}, {"finish_reason": "tool_calls" if arguments else "stop"}
    choices = [{"delta": delta} for delta in (role, *deltas)] + [{"delta": {}, **end}]
    return (
        {**head, "choices": [{"index": 0, "message": role | message, **end}]},
        [{**head, "choices": [{"index": 0, **choice}]} for choice in choices],
    )


def _anthropic(arguments):
    """Return a whole reply, and the same reply as stream events."""
    if arguments:
        empty = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": TOOL, "input": {}}
        block = empty | {"input": arguments}
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in _pieces(arguments)]
    else:
        empty, block = {"type": "text", "text": ""}, {"type": "text", "text": "Done."}
        deltas = [{"type": "text_delta", "text": piece} for piece in ("Do", "ne.")]
    usage = {"usage": {"input_tokens": 1, "output_tokens": 1}}
    head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", **usage}
    head["model"] = "stub"
    end = {"stop_reason": "tool_use" if arguments else "end_turn", "stop_sequence": None}
    return {**head, "content": [block], **end}, [
        {"type": "message_start", "message": {**head, "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": empty},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, **usage},
        {"type": "message_stop"},
    ]

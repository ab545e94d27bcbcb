"""The `repair` harness in a real sandbox, against a plain HTTP server that gives scripted replies."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lego_sandbox import HARNESSES, Connection, LocalBackend, Spec
from lego_sandbox.harnesses.repair_program import apply, has_code

BUGGY = "import os\n\n\ndef add(a, b):\n    return a - b\n\n\nLIMIT = 3\n"
FIXED = BUGGY.replace("a - b", "a + b")
PUBLIC_TESTS = {
    "pytest": "from calc import add\n\ndef test_add():\n    assert add(2, 3) == 5\n",
    "unittest": "import unittest\nfrom calc import add\n\nclass T(unittest.TestCase):\n"
    "    def test_add(self):\n        self.assertEqual(add(2, 3), 5)\n",
}


def block(operator):
    return f"Here:\n```python\ndef add(a, b):\n    return a {operator} b\n```\nDone."


def run(replies, tests="unittest", files=None):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Authorization"]) == ("/r/1/v1/chat/completions", "Bearer key")
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"])
            self.send_response(200 if replies else 403)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": replies and replies.pop(0)}}]}).encode())

    async def main(address):
        launch = HARNESSES["repair"]("Fix calc.py. ü", Connection(f"http://127.0.0.1:{address[1]}/r/1", "key", 3))
        project = files or {"calc.py": BUGGY, "other.py": "UNRELATED = 1", "test_calc.py": PUBLIC_TESTS[tests]}
        spec = Spec(files={path: (0o100644, text.encode()) for path, text in project.items()}, endpoint=address)
        async with LocalBackend() as backend, backend.start(spec) as sandbox:
            await sandbox.write(launch.files)
            result = await sandbox.exec(launch.argv, timeout=60, env=launch.env, stdin=launch.stdin)
            return result, await sandbox.changes()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            return requests, *asyncio.run(main(server.server_address))
        finally:
            server.shutdown()


@pytest.mark.parametrize(("tests", "feedback"), [("unittest", "6 != 5"), ("pytest", "assert 6 == 5")])
def test_failures_go_back_until_the_public_tests_pass(tests, feedback):
    requests, result, changes = run([block("*"), block("+"), "unused"], tests)
    first, reply, failure = (message["content"] for message in requests[-1])
    assert first == f"```python\n{BUGGY}```\n\nFix calc.py. ü\nReply with the fixed code."
    assert (len(requests), reply, result.exit_code) == (2, block("*"), 0)
    assert feedback in failure
    assert changes == {"calc.py": (0o100644, FIXED.encode())}


def test_it_stops_after_its_turns():
    requests, result, changes = run(["No idea."] * 4)
    assert [json.loads(line) for line in result.output.splitlines()] == [
        {"turn": n, "applied": False} for n in (1, 2, 3)
    ]
    assert "no valid code" in requests[-1][-1]["content"]
    assert changes == {}


def test_an_empty_file_gets_whole_programs_and_a_project_can_word_its_feedback():
    judge = "import calc\nif calc.X != 2:\n    print('X is', calc.X, 'y' * 9000)\n    exit(1)"
    replies = ["```python\nX = 1\ndef f(): pass\n```", "Sure\n```python\nX = 1 + 1\n```"]
    requests, _, changes = run(replies, files={"calc.py": "", "public_tests.py": judge})
    first, _, feedback = (message["content"] for message in requests[-1])
    assert first == "Fix calc.py. ü\nReply with all of the code, in one ```python block."
    assert feedback.startswith("X is 1 yyy") and len(feedback) < 4100
    assert changes["calc.py"] == (0o100644, b"X = 1 + 1\n")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (block("+"), True),
        ("print(1)", True),
        ("Yes", False),
        ("Answer: 3", False),
        ("```\n```", False),
        ("def f(", False),
    ],
)
def test_what_counts_as_code(reply, expected):
    assert has_code(reply) == expected


def test_a_refusal_ends_it():
    _, result, _ = run([])
    assert result.exit_code == 1
    assert "403" in result.output


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (block("+"), FIXED),
        ("def add(a, b):\n    return a + b", FIXED),
        ("```\ndef add(a, b):\n    return a + b\nprint(add(1, 2))\n", FIXED),
        ("```text\nnot code!\n```\n" + block("+"), FIXED),
        ("```python\nimport os\ndef add(a, b):\n    return a + b\n```", FIXED),
        (
            "```python\nimport math\ndef add(a, b):\n    return plus(a, b)\ndef plus(a, b): return a + b\n```",
            BUGGY.replace("def add", "import math\n\ndef plus(a, b): return a + b\n\ndef add").replace(
                "a - b", "plus(a, b)"
            ),
        ),
        (
            "ONE = 1\nLIMIT = 9\ndef add(a, b):\n    c = a * ONE\n    return c + b + LIMIT\nc = add(1, 2)",
            BUGGY.replace("def add", "ONE = 1\n\ndef add").replace(
                "return a - b", "c = a * ONE\n    return c + b + LIMIT"
            ),
        ),
        ("```python\ndef add(a, b):\n    return a +", None),
        ("```python\ndef other(): pass\n```", None),
        ("\0" + "(" * 5000, None),
    ],
)
def test_replies_are_applied_by_definition(reply, expected):
    assert apply(reply, {"calc.py": BUGGY}).get("calc.py") == expected

"""Runs solution.py on the public tests, and says how each one failed. It exits with 0 if none did.

Each test has a process of its own, with limits on its time, memory and output.
"""

import ast
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import traceback

FIELD_CHARACTERS, LISTED_FAILURES, OUTPUT_BYTES = 250, 4, 64 << 20
INTERPRETER_MB = 32
PASSED = "passed"


def main() -> int:
    with open(os.path.splitext(__file__)[0] + ".json", encoding="utf-8") as file:
        tests = json.load(file)
    if len(sys.argv) > 1:
        return check_function(tests["imports"], sys.stdin.read())
    failures: list[str] = []
    for case in tests["cases"]:
        if len(failures) < LISTED_FAILURES and (found := failure(case, tests["seconds"], tests["memory_mb"])):
            failures.append(found)
    if failures:
        print("The code failed these tests:", *failures, sep="\n\n- ")
    return int(bool(failures))


def failure(case: dict[str, str], seconds: float, memory_mb: int) -> str | None:
    """The test, with one of four things: wrong output, an exception, a time-out, or too much memory."""
    is_program = "input" in case
    given = case["input"] if is_program else case["code"]
    status, output, errors = run(["solution.py"] if is_program else [__file__, "case"], given, seconds, memory_mb)
    last_error = errors.strip().rpartition("\n")[2]
    if status in (None, -signal.SIGPROF):
        cause = f"Time-out: it took more than {seconds:g} s."
    elif status == -signal.SIGKILL or (status and last_error.startswith("MemoryError")):
        cause = f"Out of memory: it took more than {memory_mb} MB."
    elif status:
        cause = "Exception:\n" + shorten(errors or f"The process ended with status {status}.", keep_end=True)
    elif is_program:
        if same_answer(output, case["output"]):
            return None
        cause = f"Wrong output. Expected:\n{shorten(case['output'])}\nGot:\n{shorten(output) or '(nothing)'}"
    elif output == PASSED:
        return None
    else:
        cause = "Wrong output. " + (output[: 3 * FIELD_CHARACTERS] or "The code exited before the test was done.")
    return ("Input:\n" if is_program else "") + shorten(given or "import solution") + "\n" + cause


def run(arguments: list[str], given: str, seconds: float, memory_mb: int) -> tuple[int | None, str, str]:
    """CPU time counts, so a busy machine fails no test. The status is None for a process that only waited."""

    def limit() -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        resource.setrlimit(resource.RLIMIT_DATA, ((memory_mb + INTERPRETER_MB) << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (OUTPUT_BYTES, OUTPUT_BYTES))

    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        source.write(given.encode())
        source.seek(0)
        command, patience = [sys.executable, "-B", "-X", "utf8", *arguments], 5 * seconds + 5
        try:
            done = subprocess.run(command, stdin=source, stdout=out, stderr=errors, preexec_fn=limit, timeout=patience)
        except subprocess.TimeoutExpired:
            return None, "", ""
        out.seek(0)
        errors.seek(max(errors.seek(0, os.SEEK_END) - 16 * FIELD_CHARACTERS, 0))
        return done.returncode, out.read().decode(errors="replace"), errors.read().decode(errors="replace")


def same_answer(output: str, expected: str) -> bool:
    """Word by word, in any letter case. Whole numbers must be equal, and others within 0.00001."""
    ours, theirs = output.lower().split(), expected.lower().split()
    return ours == theirs or (len(ours) == len(theirs) and all(map(same_word, ours, theirs)))


def same_word(ours: str, theirs: str) -> bool:
    if ours == theirs or not all(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", w) for w in (ours, theirs)):
        return ours == theirs
    from decimal import Decimal  # A float cannot tell large whole numbers apart.

    return abs(Decimal(ours) - Decimal(theirs)) < Decimal("1e-5")


def check_function(imports: str, code: str) -> int:
    """In the test's own process. What the solution prints is dropped."""
    report, sys.stdout = sys.stdout, open(os.devnull, "w")  # noqa: SIM115
    names: dict[str, object] = {}
    try:
        exec(imports, names)
        match ast.parse(code).body:
            case [ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]))]:
                got, expected = (eval(ast.unparse(side), names) for side in (left, right))
                wrong = got != expected and f"Expected {shorten(repr(expected))}, got {shorten(repr(got))}."
            case [ast.Assert(test=test)]:
                wrong = not eval(ast.unparse(test), names) and "The assertion is false."
            case _:
                exec(code, names)
                wrong = False
    except Exception as error:  # noqa: BLE001 - the solution can raise anything.
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith("solution.py")]
        print(*traceback.format_list(frames), *traceback.format_exception_only(error), sep="", file=sys.stderr)
        return 1
    report.write(wrong or PASSED)
    report.flush()
    return 0


def shorten(text: str, keep_end: bool = False) -> str:
    if len(text := text.strip()) <= FIELD_CHARACTERS:
        return text
    return "..." + text[-FIELD_CHARACTERS:] if keep_end else text[:FIELD_CHARACTERS] + "..."


if __name__ == "__main__":
    sys.exit(main())

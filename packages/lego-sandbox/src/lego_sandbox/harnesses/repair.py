"""Launches the built-in `repair` harness."""

from importlib.resources import files

from .launch import Connection, Launch

_PROGRAM = "/opt/harness/repair.py"


def repair(instruction: str, connection: Connection) -> Launch:
    return Launch(
        argv=["python", "-I", "-S", _PROGRAM, str(connection.max_turns)],
        env={"OPENAI_BASE_URL": f"{connection.base_url}/v1", "OPENAI_API_KEY": connection.api_key},
        stdin=instruction.encode(),
        files={_PROGRAM: (0o100644, files(__package__).joinpath("repair_program.py").read_bytes())},
    )

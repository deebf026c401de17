"""IREE's compiler, as a child process."""

import re
import subprocess
from dataclasses import dataclass

from ..errors import BrokenError, CannotRunError

# A compiled program is also a zip file.
_PROGRAM_MAGIC = b"PK"
_QUOTED_CHARACTERS = 300


class CompileError(CannotRunError):
    def __init__(self, done: subprocess.CompletedProcess[bytes]) -> None:
        said = done.stderr.decode(errors="replace").partition("Please report issues")[0].splitlines()
        errors = [line for line in said if "error:" in line.lower()]
        quote = (errors or said or [""])[0].partition("error: ")
        ending = "crashed" if done.returncode < 0 else "failed" if done.returncode else "wrote no program"
        super().__init__(f"IREE's compiler {ending}: {(quote[2] or quote[0])[:_QUOTED_CHARACTERS]}".rstrip(": ."))
        # Those of its input that it blames.
        self.lines = {int(number) for line in errors for number in re.findall(r"^<stdin>:(\d+):", line)}


@dataclass(frozen=True)
class Compiler:
    path: str
    flags: tuple[str, ...]
    threads: int

    def compile(self, source: bytes | str) -> bytes:
        command = [self.path, *self.flags, *["--mlir-disable-threading"] * (self.threads == 1), "-"]
        try:
            data = source.encode() if isinstance(source, str) else source
            done = subprocess.run(command, input=data, capture_output=True, check=False)
        except OSError as error:
            raise BrokenError(f"cannot run {self.path}: {error}. Install iree-base-compiler again.") from None
        if done.returncode or not done.stdout.startswith(_PROGRAM_MAGIC):
            raise CompileError(done)
        return done.stdout

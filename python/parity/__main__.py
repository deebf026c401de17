"""The `parity` command."""

import importlib
import os
import sys


def main() -> None:
    arguments = sys.argv[1:]
    _switch_environment(arguments)
    importlib.import_module("parity._native").main(["parity", *arguments])


def _switch_environment(arguments: list[str]) -> None:
    """An interpreter that is running cannot take another's packages, so `--python` starts that one."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--python=") else [word])]
    if "--python" not in words[:-1]:
        return
    chosen = words[words.index("--python") + 1]
    python = os.path.abspath(os.path.join(chosen, "bin", "python") if os.path.isdir(chosen) else chosen)
    if python == sys.executable:
        return
    native = importlib.import_module("parity._native").__file__
    script = (
        "import importlib.util as u, sys\n"
        f"if sys.version_info[:2] != {sys.version_info[:2]}:\n"
        f"    print('error: --python must be Python {sys.version_info[0]}.{sys.version_info[1]}.', file=sys.stderr)\n"
        "    sys.exit(3)\n"
        f"spec = u.spec_from_file_location('_native', {native!r})\n"
        "native = u.module_from_spec(spec)\n"
        "spec.loader.exec_module(native)\n"
        "native.main(['parity', *sys.argv[1:]])"
    )
    try:
        # IREE's compiler still comes from this environment.
        os.execve(python, [python, "-P", "-c", script, *arguments], {"PARITY_PYTHON": sys.executable, **os.environ})
    except OSError as error:
        print(f"error: cannot start Python at {python}: {error.strerror}. Check --python.", file=sys.stderr)
        sys.exit(3)


if __name__ == "__main__":
    main()

"""Prints the folder of a hub model, once its settings or weights are there. Exit 2 is a refusal, with its reason."""

import contextlib
import errno
import os
import sys
from pathlib import Path
from typing import NoReturn

SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", "*.tiktoken"]
# Sub-folders hold conversions, but for the numbered ones of sentence-transformers. `consolidated` is the same
# weights again under other names.
UNWANTED = ["[!0-9]*/*", "consolidated*"]


def causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    return chain


def refusal(model: str, part: str, error: BaseException) -> str:
    kinds = {type(cause).__name__ for cause in causes(error)}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes(error)}
    if "GatedRepoError" in kinds:
        return f"{model} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
    if "RevisionNotFoundError" in kinds:
        return f"{model} has no such revision. Check what follows the @."
    if kinds & {"RepositoryNotFoundError", "HFValidationError"} or statuses & {401, 404}:
        return f"{model} is not a folder here, and is unknown to the hub or private. Check the name, or set HF_TOKEN."
    if 403 in statuses:
        return f"{model} is not a folder here, and the hub refuses it (403). Check the name and your access."
    lack = "is not a folder here or in the cache" if part == "settings" else "has no whole weights in the cache"
    return f"{model} {lack}, and the hub is unreachable. Go online, or unset HF_HUB_OFFLINE."


def end(code: int, part: str, message: str) -> NoReturn:
    # While weights come, stderr goes straight to the user.
    print(f"\n{message}", file=sys.stdout if part == "weights" else sys.stderr)
    sys.exit(code)


def main(model: str, revision: str, part: str) -> None:
    """`part` is `settings` or `weights`."""
    if part == "weights" and not sys.stderr.isatty():
        # A log gets the bars too, but seldom.
        os.environ.setdefault("TQDM_POSITION", "-1")
        os.environ.setdefault("TQDM_MININTERVAL", "10")
    try:
        from huggingface_hub import snapshot_download, try_to_load_from_cache
    except ImportError:
        end(3, part, f"huggingface_hub is missing. Run `{sys.executable} -m pip install huggingface_hub`.")
    patterns = SETTINGS if part == "settings" else ["*.safetensors"]
    if part == "weights":
        print(f"fetching the weights of {model}", file=sys.stderr)
    try:
        # Progress goes to stderr, and stdout holds the answer alone.
        with contextlib.redirect_stdout(sys.stderr):
            folder = snapshot_download(
                model, revision=revision or None, allow_patterns=patterns, ignore_patterns=UNWANTED
            )
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EROFS, errno.EACCES):
            end(3, part, f"cannot write Hugging Face's cache: {error}. Free some space, or set HF_HOME.")
        # `from_pretrained` caches only the files that it reads. Offline, those have to do.
        is_partial = part == "settings" and type(error).__name__ == "IncompleteSnapshotError"
        config = try_to_load_from_cache(model, "config.json", revision=revision or None) if is_partial else None
        if not isinstance(config, str):
            end(2, part, refusal(model, part, error))
        folder = str(Path(config).parent)
    print(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])

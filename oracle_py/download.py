"""Prints the folder of a hub model, fetching what is missing. Exit 2 is a refusal, with its reason."""

import contextlib
import errno
import sys

SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", "*.tiktoken"]


def refusal(model: str, error: BaseException) -> str:
    causes: list[BaseException] = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    kinds = {type(cause).__name__ for cause in causes}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if "GatedRepoError" in kinds:
        return f"{model} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
    if "RevisionNotFoundError" in kinds:
        return f"{model} has no such revision. Check what follows the @."
    if kinds & {"RepositoryNotFoundError", "HFValidationError"} or statuses & {401, 404}:
        return f"{model} is not a folder here, and is unknown to the hub or private. Check the name, or set HF_TOKEN."
    if 403 in statuses:
        return f"{model} is not a folder here, and the hub refuses it (403). Check the name and your access."
    return (
        f"{model} is not a folder here or in the cache, and the hub is unreachable. Go online, or unset HF_HUB_OFFLINE."
    )


def main(model: str, revision: str, weights: str) -> None:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        sys.exit(f"huggingface_hub is missing. Run `{sys.executable} -m pip install huggingface_hub`.")
    patterns = SETTINGS + (["*.safetensors"] if weights else [])
    try:
        # Progress goes to stderr, and stdout holds the answer alone.
        with contextlib.redirect_stdout(sys.stderr):
            folder = snapshot_download(
                model, revision=revision or None, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EROFS, errno.EACCES):
            sys.exit(f"cannot write Hugging Face's cache: {error}. Free some space, or set HF_HOME.")
        print(f"\n{refusal(model, error)}", file=sys.stderr)
        sys.exit(2)
    print(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])

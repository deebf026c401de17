"""A checkpoint has two right tokenisations, and on some prompts they differ.

transformers 5 builds most tokenizers' pipelines from their class and takes only the vocabulary from
`tokenizer.json`. Earlier versions, and most other runtimes, run the pipeline that the file holds.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ...protocol.request import Tokenisation


def note(matched: Tokenisation | None) -> str:
    """For a prompt on which the two differ."""
    differ = f"{Tokenisation.AS_FILED.value} and {Tokenisation.REBUILT.value} tokenise a prompt differently"
    return f"{differ}, and either is right: the port's ids match {matched.value if matched else 'neither'}"


def _as_filed(tokenizer: Any) -> Any:
    """`None` where there is no such file, or the tokenizer is not one that could run it."""
    path = Path(getattr(tokenizer, "name_or_path", ""), "tokenizer.json")
    if not hasattr(tokenizer, "_tokenizer") or not path.is_file():
        return None
    if "_parity_as_filed" not in vars(tokenizer):
        filed = type(tokenizer._tokenizer).from_file(str(path))
        known = {token.content for token in filed.get_added_tokens_decoder().values()}
        declared = [token for _, token in sorted(tokenizer.added_tokens_decoder.items())]
        filed.add_tokens([token for token in declared if token.content not in known])
        vars(tokenizer)["_parity_as_filed"] = filed
    return vars(tokenizer)["_parity_as_filed"]


@contextmanager
def tokenising(tokenizer: Any, tokenisation: Tokenisation) -> Iterator[None]:
    filed = _as_filed(tokenizer) if tokenisation is Tokenisation.AS_FILED else None
    if filed is None:
        yield
    else:
        with patch.object(tokenizer, "_tokenizer", filed):
            yield

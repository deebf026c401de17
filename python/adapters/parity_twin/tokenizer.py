"""A tokenizer with a token for each byte, for an architecture that comes with no model."""

import json
from pathlib import Path

import tokenizers

# A multiple of 64, so that the embeddings can be quantised along either side.
VOCABULARY = 320
SPECIAL = {"pad": "<pad>", "bos": "<s>", "eos": "</s>", "unk": "<unk>"}
IDS = {f"{role}_token_id": at for at, role in enumerate(SPECIAL)}
_MARK = "made_up_by_parity"


def is_made_up(folder: Path) -> bool:
    """Whether the checkpoint in this folder has this tokenizer."""
    settings = folder / "tokenizer_config.json"
    return settings.exists() and _MARK in json.loads(settings.read_text(encoding="utf-8-sig"))


def write_tokenizer(folder: Path) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # Some runtimes refuse a tokenizer with no merges. These join bytes that no UTF-8 text has.
    merges = [("ÿ", other) for other in alphabet[: VOCABULARY - len(alphabet) - len(SPECIAL)]]
    tokens = [*SPECIAL.values(), *alphabet, *("".join(pair) for pair in merges)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings: dict[str, object] = {f"{role}_token": token for role, token in SPECIAL.items()}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", _MARK: True}
    # A model that also sees pictures then takes text without its image processor.
    settings |= {"processor_class": settings["tokenizer_class"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

"""Which tokens a server may mean by a text. Servers spell a token in several ways, and many tokens alike."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from ...protocol.errors import InputError
from ...protocol.served import ListedToken

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# The byte that each character of a byte-level vocabulary stands for.
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + at): byte for at, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)}


class Spellings:
    def __init__(self, tokenizer: Any, vocabulary_size: int) -> None:
        self._tokenizer, self._size = tokenizer, vocabulary_size
        self._known = min(vocabulary_size, len(tokenizer)) if tokenizer else 0

    @cached_property
    def _pieces(self) -> list[str]:
        return [piece or "" for piece in self._tokenizer.convert_ids_to_tokens(list(range(self._known)))]

    @cached_property
    def _is_byte_level(self) -> bool:
        return any(piece.startswith("Ġ") for piece in self._pieces)

    def own_bytes(self, token: int) -> bytes:
        """What it adds to a text that it does not start."""
        if token >= self._known:
            return b""
        piece = self._pieces[token]
        if self._is_byte_level and all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        if len(piece) == 6 and piece.startswith("<0x"):
            return bytes.fromhex(piece[3:5])
        alone, twice = (self._tokenizer.decode([token] * count) for count in (1, 2))
        return str(twice.removeprefix(alone)).encode()

    @cached_property
    def silent(self) -> set[int]:
        """Those that a server may leave out of its text."""
        added = set(self._tokenizer.added_tokens_decoder) if self._tokenizer else set()
        return {token for token in added if token < self._size} | set(range(self._known, self._size))

    @cached_property
    def by_own_bytes(self) -> dict[bytes, list[int]]:
        table = defaultdict(list)
        for token in range(self._known):
            table[self.own_bytes(token)].append(token)
        return dict(table)

    @cached_property
    def _by_spelling(self) -> dict[bytes, list[int]]:
        table: dict[bytes, set[int]] = defaultdict(set, {b"": set(self.silent)})
        for own, tokens in self.by_own_bytes.items():
            lossy = own.decode(errors="replace")
            # A part of a character is given as it is, or as U+FFFD, or left out.
            forms = {own, lossy.encode(), own.decode(errors="ignore").encode(), lossy.rstrip("\ufffd").encode()}
            # Alone, a word of SentencePiece's loses its space.
            forms |= set() if self._is_byte_level else {own.removeprefix(b" ")}
            for token in tokens:
                for form in (*forms, self._pieces[token].encode()):
                    table[form].add(token)
        return {form: sorted(tokens) for form, tokens in table.items()}

    def candidates(self, token: ListedToken) -> list[int]:
        if token.id is None:
            return [] if token.spelling is None else self._by_spelling.get(bytes(token.spelling), [])
        if token.id >= self._size:
            raise InputError(
                f"the server gives token {token.id}, and the model has only {self._size}. It serves another model, "
                "so check --model and --served-model."
            )
        return [token.id]

    def unlisted_before(self, token: ListedToken) -> list[int] | None:
        """llama-server lists no token that ends within a character. `None` if the bytes do not tell which."""
        if token.id is None or not token.spelling or token.id >= self._known:
            return []
        spelt, own = bytes(token.spelling), self.own_bytes(token.id)
        held = spelt.removesuffix(own) if spelt.endswith(own) and token.id not in self.silent else spelt
        if held.isascii() or spelt in (own.decode(errors="replace").encode(), self._pieces[token.id].encode()):
            return []
        splits = list(self._splits(held)) if len(held) <= 8 else []
        return splits[0] if len(splits) == 1 else None

    def _splits(self, text: bytes) -> Any:
        for length in range(1, len(text) + 1):
            for token in self.by_own_bytes.get(text[:length], ()):
                yield from ([token, *rest] for rest in self._splits(text[length:])) if text[length:] else [[token]]

    @cached_property
    def _not_text(self) -> set[int]:
        broken = (tokens for own, tokens in self.by_own_bytes.items() if "\ufffd" in own.decode(errors="replace"))
        return {token for tokens in broken for token in tokens}

    def may_start(self, text: bytes, is_first: bool) -> list[int]:
        """Every token from which an answer could go on as `text` does. A server may trim an answer's start."""
        starts = {text[:length] for length in range(1, min(len(text), 256) + 1)}
        options = {token for start in starts for token in self.by_own_bytes.get(start, ())}
        for own, tokens in self.by_own_bytes.items() if is_first else ():
            options.update(tokens if not own.strip() or own.lstrip() in starts else ())
        return sorted(options | self.silent | self._not_text)

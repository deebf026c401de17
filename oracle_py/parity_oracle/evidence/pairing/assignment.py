"""Which of a dump's tensors each of the model's is."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from .pieces import Piece
from .pool import Pool, Taken
from .walk import Paired, role_of

NUMBER = re.compile(r"[0-9]+")


@dataclass
class Assignment:
    # By the name that a trace would give each.
    pairs: dict[str, Paired] = field(default_factory=dict)
    # Inputs: the dump's name for each and, where the dump lacks it, its values.
    inputs: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    given: dict[str, list[list[int]]] = field(default_factory=dict)

    def pieces(self) -> frozenset[Piece]:
        return frozenset(piece for paired in self.pairs.values() for piece in paired.match.pieces)

    def sources(self) -> set[str]:
        """The dump's tensors of which some part is used."""
        return {*(piece.source for piece in self.pieces()), *(name for name, _ in self.inputs.values())}


def complete_head(pairs: dict[str, Paired], pool: Pool, heads: list[str]) -> None:
    """Logits that are dumped twice, the second time widened, show in which dtype the port computes."""
    logits = pairs.get("output.logits")
    if not logits or len(heads) != 1 or heads[0] in pairs or len(logits.match.pieces) != 1:
        return
    (own,), taken = logits.match.pieces, Taken(piece for paired in pairs.values() for piece in paired.match.pieces)
    for piece in (piece for piece in pool.shapes if piece == Piece(piece.source) and taken.allows(piece)):
        is_other_dtype = pool.tensors[piece.source].dtype != pool.tensors[own.source].dtype
        if is_other_dtype and pool.shapes[piece] == pool.shapes[own] and pool.values(piece).equal(pool.values(own)):
            by_width = sorted((own, piece), key=lambda one: "16" not in pool.tensors[one.source].dtype)
            pairs[heads[0]], pairs["output.logits"] = (
                replace(logits, match=replace(logits.match, pieces=(one,))) for one in by_width
            )
            return


def layer_forms(name: str, layer: int) -> set[tuple[str, str, int]]:
    """Each number in the name that may count the layers: what is around it, and what it counts from."""
    numbers = (number for number in NUMBER.finditer(name) if int(number[0]) - layer in (0, 1))
    return {(name[: number.start()], name[number.end() :], int(number[0]) - layer) for number in numbers}


def complete_by_names(pairs: dict[str, Paired], pool: Pool, modules: set[str]) -> None:
    """A faulty layer's tensors match nothing, but are named as the other layers' are. So they are judged too."""
    by_role: dict[str, list[tuple[int, Paired]]] = defaultdict(list)
    for target, paired in pairs.items():
        if (number := re.search(r"\.(\d+)", f".{target}")) and len(paired.match.pieces) == 1:
            by_role[role_of(target)].append((int(number[1]), paired))
    taken = Taken(piece for paired in pairs.values() for piece in paired.match.pieces)
    by_form: dict[tuple[str, str], list[tuple[int, Piece]]] = defaultdict(list)
    for piece in filter(taken.allows, pool.shapes):
        for number in NUMBER.finditer(piece.name):
            by_form[piece.name[: number.start()], piece.name[number.end() :]].append((int(number[0]), piece))
    for role, members in by_role.items():
        forms = [layer_forms(paired.match.pieces[0].name, layer) for layer, paired in members]
        model = members[0][1]
        for before, after, offset in set.intersection(*forms) if len(members) > 1 else ():
            for count, piece in by_form[before, after]:
                target, like = role.replace("*", str(count - offset)), model.match.pieces[0]
                is_open = target not in pairs and target.partition(":")[0] in modules and taken.allows(piece)
                if is_open and pool.shapes[piece] == pool.shapes[like] and piece.cutting == like.cutting:
                    taken.add([piece])
                    pairs[target] = replace(model, match=replace(model.match, pieces=(piece,), error=0.0))

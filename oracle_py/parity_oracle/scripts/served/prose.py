"""Seeded text of any length. A trained model rounds more wildly on random tokens than on the text that it serves."""

import random

_WHO = """A baker|The night nurse|My neighbour's son|An old sailor|The committee|A young engineer|Her uncle
|The last king|Two students|A tax inspector|The goalkeeper|Our landlord|A violin maker|The pilot|Dr. Okafor"""
_DID = """repaired|refused to sell|measured|wrote a long letter about|lost|painted|argued for hours about|discovered
|borrowed|could not explain|buried|ordered|photographed|quietly replaced|dreamt of|insured"""
_WHAT = """the broken oven|a map of the northern coast|three copper pipes|the family's piano|an unpaid bill|the bridge
|a jar of wild honey|the second engine|a rare beetle|the old contract|a wooden telescope|the missing page"""
_WHEN = """before the storm|in the spring of {year}|on the way to Lisbon|for {number} dollars|while the river rose
|after {number} days of rain|behind the station|without telling anyone|during the election|at {hour} in the morning"""
_FORMS = [
    "{who} {did} {what} {when}, because",
    "{who} {did} {what} {when}. Then",
    "Why has no one {did} {what}? {who} says that",
    "In {year}, {what} cost {number} francs, and",
    '"We {did} {what}," she said {when}. "',
    "def step_{hour}(items, limit={number}):\n    total = sum(items)\n",
    "Question: What is {number} times {hour}? Answer:",
    "Notes on {what}:\n1. {who} {did} it {when}.\n2.",
]
# On these, tokenizers that differ in their splitting rules or their bytes give other ids.
AWKWARD = [
    "It's 1234567.89 km, isn't it? WE'LL see: 3.5% of 2024-06-01.",
    "def f(x):\n\tif x  >= 10:\n        return [x**2,   -1]\n\n\nprint(f(7))",
    "Größe, naïve café, Привет мир, 東京タワー, 한국어 and 🙂 too.",
]


def prose(chance: random.Random, characters: int) -> str:
    def one_of(choices: str) -> str:
        return chance.choice(choices.replace("\n", "").split("|"))

    parts: list[str] = []
    while sum(map(len, parts)) < characters:
        numbers = {"year": chance.randint(1700, 2020), "number": chance.randint(2, 900), "hour": chance.randint(2, 9)}
        words = {"who": one_of(_WHO), "did": one_of(_DID), "what": one_of(_WHAT), "when": one_of(_WHEN)}
        parts.append(chance.choice(_FORMS).format(**words, **numbers).format(**numbers))
    return " ".join(parts)

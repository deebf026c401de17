"""A StableHLO module as plain data: reading it, printing parts of it, and walking through it."""

"""Why a stage failed: the smallest part that still does, its cause, a flag that mends it, and a reproducer."""

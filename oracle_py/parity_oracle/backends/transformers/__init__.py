"""transformers, with PEFT's adapters and sentence-transformers' modules."""

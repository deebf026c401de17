"""How a trace lines up with the model: the order of its tensors, and what each answers for."""

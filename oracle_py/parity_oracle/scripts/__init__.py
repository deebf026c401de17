"""What a pass feeds the model, and where it stops."""

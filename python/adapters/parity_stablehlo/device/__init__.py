"""The system under test: IREE's compiler and one of its devices. Nothing here knows of XLA."""

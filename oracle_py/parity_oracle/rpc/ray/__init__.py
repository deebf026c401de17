"""Spreads a trace's layers over Ray workers. A stage needs only the port's own input, so they are independent."""

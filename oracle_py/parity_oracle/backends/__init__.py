"""What each library's models are loaded by, and every private name of that library."""

"""Makes the files that other runtimes load, for the tests and for `./dev qualify-runtimes`."""

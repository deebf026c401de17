"""The benchmarks behind `./dev bench`. `docs/performance.md` gives their method."""

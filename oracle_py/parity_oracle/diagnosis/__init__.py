"""Why a stage failed. It sees the port's tensors and the oracle, and nothing else of the port."""

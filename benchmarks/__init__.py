"""Speed and memory of shardwise beside PyTorch's engines. Run `python -m benchmarks --help`."""

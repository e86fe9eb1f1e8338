"""Speed, as ratios to peers measured in the same run. Start with `python -m benchmarks --help`."""

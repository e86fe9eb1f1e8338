"""`python -m benchmarks.device`: all that a first run on a GPU or a TPU needs."""

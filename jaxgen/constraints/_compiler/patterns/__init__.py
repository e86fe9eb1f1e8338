"""Regular expressions, string formats and ranges of numbers, each as a `Language`."""

"""What the results must be, from formulas, brute force, hooks and other libraries."""

"""The step, which is the pass of the model and then the choice of tokens, and the loops that repeat it."""

"""Turns an automaton over bytes into a transition table over one tokenizer's tokens."""

"""Looks at programs that are traced, lowered or compiled."""

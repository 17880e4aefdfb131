"""Strata: a notebook server whose ready cells show what a fresh run would show."""

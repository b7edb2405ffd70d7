"""Corrections of the ways in which stock misreads or refuses media."""

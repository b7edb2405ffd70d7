"""Opt-in corrections of stock's answers, a file for each. `corrects` logs a fault while its fix is off."""

"""The parts of the test suite, and the record of those that have passed."""

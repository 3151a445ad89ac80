"""Data and models of the apps."""

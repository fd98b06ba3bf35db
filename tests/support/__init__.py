"""Helpers that the test modules share, with one module for each job."""

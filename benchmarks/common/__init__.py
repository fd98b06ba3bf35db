"""Utilities that all benchmark commands share."""

"""Refusals, and the checks that all ranks are doing the same."""

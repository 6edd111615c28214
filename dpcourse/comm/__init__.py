"""The one door that every byte goes through, and the collectives built on it."""

"""The shipped studies, one folder each, and what they share."""

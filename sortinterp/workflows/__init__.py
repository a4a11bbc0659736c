"""Whole jobs: loading by name, the catalogue of shipped results, reports and reproducing a study."""

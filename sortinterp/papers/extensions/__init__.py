"""The study of the questions that the width paper left open."""

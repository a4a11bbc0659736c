"""Explanations of a model: as a program with measured agreement, as a circuit, or by testing a hypothesis."""

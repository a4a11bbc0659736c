"""Proofs that an agent is right on every input: search, enumeration, the solver, certificates and repair."""

"""Views of explanations: votes, the ladder of descriptions, and circuits."""

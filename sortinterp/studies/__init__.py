"""Statistics over models, and the rules that turn them into verdicts and answers."""

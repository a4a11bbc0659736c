"""The mechanisms study: what sorting transformers learn, across widths, teachers, tasks and lengths."""

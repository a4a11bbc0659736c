"""The study of *Interpreting Transformers on a Sorting Task*."""

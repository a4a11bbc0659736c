"""What all views share: the theme, figures, pages, templates and scripts."""

"""Views of one model, and of what the probes find in it. The modules follow the folders of `probes/`."""

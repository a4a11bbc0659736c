"""The studies that `reproduce` runs. Each module named in `workflows.study.STUDIES` declares one, as `STUDY`."""

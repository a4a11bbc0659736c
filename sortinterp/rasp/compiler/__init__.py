"""The passes that turn a RASP program into a transformer's weights. `passes.py` lists them in order."""

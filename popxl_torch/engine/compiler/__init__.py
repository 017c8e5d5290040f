"""The passes from recorded graphs to one Python function. `passes.py` gives their order."""

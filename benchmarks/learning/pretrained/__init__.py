"""How much pretrained models learn from each rollout, on tasks that fit a CPU. See `__main__.py`."""

"""How much is learned from each rollout: on tiny models (see `__main__.py`), and in `pretrained` on real ones."""

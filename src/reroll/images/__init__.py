"""Images as they travel through a run: as handles to their files, as marks in messages, and as tokens."""

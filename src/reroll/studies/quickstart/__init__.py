"""`reroll quickstart`: a small pretrained model learns a generated task, from files that the user can go on to edit."""

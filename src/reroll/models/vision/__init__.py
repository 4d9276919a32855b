"""A model's images: its processor, its frozen tower, and how the tower's features enter the text model."""

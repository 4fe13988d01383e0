"""Images: their towers, their positions, and their place among the rows of a step."""

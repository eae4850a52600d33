"""What a model's layers are, and what identifies its keys."""

"""What is stored: the run folder, its files, and the migration of older formats."""

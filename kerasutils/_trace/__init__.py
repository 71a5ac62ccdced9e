"""What traced code does besides returning, one effect a file, and who listens to it."""

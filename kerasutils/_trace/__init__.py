"""What traced code does besides returning, and who listens to it."""

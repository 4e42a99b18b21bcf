"""What a person reads after a failure."""

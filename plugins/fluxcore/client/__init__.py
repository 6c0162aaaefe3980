"""What asks a running instance."""

"""What jobs ask for and hold, and what operators decide."""

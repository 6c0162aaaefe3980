"""What the controller says about jobs and nodes, and what a process inside a job has."""

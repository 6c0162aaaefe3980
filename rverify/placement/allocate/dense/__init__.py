"""Mode `dense`: each job goes where it strands the least GPU capacity, for jobs like those that have started."""

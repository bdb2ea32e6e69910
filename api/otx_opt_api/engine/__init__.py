"""Runs jobs. DBOS holds the queue, a worker supervises, and each job has a process of its own."""

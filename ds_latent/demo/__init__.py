"""The whole pipeline on a task that two cores learn in minutes."""

"""From settings to a folder of certificates: the grid, its plan and its tasks."""

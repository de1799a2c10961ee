"""A user's loss: checked before any work, then evaluated in blocks or compiled into one loop."""

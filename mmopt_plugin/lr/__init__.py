"""Private. Learning rates: scaling by batch size, and schedules."""

"""Private. The one place that decides what a setting's value means, and whether it is valid."""

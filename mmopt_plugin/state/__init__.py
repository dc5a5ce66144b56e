"""Private. What a state tensor is, and how numbers are stored in fewer bits."""

"""Private. The mmengine adapter: the hooks and wrappers that a user's own config names."""

"""Private. The mmengine adapter: the constructors, hooks and wrappers that a user's own config names."""

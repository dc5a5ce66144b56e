"""Private. The rules that give each parameter its learning rate and decay. No mm library is needed."""

"""What a run needs of the operating system: its processes, signals, terminal and the work dir's lock."""

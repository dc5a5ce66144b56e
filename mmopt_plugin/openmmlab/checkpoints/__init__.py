"""Saves and resumes a ``Runner``'s checkpoints, for ``SafeResumeHook`` and for our trainer."""

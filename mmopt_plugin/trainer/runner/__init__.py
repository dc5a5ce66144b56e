"""Runs an ordinary mmengine ``Runner`` config."""

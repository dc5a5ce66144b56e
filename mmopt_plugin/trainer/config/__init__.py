"""Reads config files and the command line into typed settings."""

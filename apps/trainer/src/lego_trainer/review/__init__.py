"""Reads a run folder, live or finished, without torch. Whatever the folder holds is untrusted."""

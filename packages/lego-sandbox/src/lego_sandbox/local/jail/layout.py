"""What the host and the jail agree on about a sandbox's files."""

UID = 1000
HOME = "/home/agent"

Entry = tuple[str, str, str]
"""A kind (bind, link, text or empty), a path in the sandbox, and the host path, link target or text."""

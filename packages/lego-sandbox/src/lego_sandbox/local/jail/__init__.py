"""The programs that build and supervise local sandboxes.

They run as a top-level package in a bare interpreter, which forks in a millisecond and holds none of the host's
secrets. They import only the standard library, and all of it up front: the host's files are gone by the first fork.
"""

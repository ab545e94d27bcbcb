"""The loop, and what feeds and watches it. It knows its workers only through small protocols."""

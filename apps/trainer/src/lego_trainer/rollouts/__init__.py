"""One rollout: a harness in a sandbox, the proxy beside it, and the grading of what it leaves."""

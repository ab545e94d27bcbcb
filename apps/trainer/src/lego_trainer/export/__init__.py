"""A run's model, rollouts and dashboard, in forms that need no lego-rl."""

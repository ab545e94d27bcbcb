"""Where the rollouts, the engines and the learner run: in this process, or on Ray."""

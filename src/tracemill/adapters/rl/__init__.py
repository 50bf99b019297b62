"""What RL trainers write, one module for each, and the rollouts of the recorder."""

"""What a job will need, worked out from its model's shape and its settings alone."""

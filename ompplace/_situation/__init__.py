"""Where this process finds itself: under which launcher and scheduler, near which GPUs, beside which jobs."""

"""Sites, activation patching, attribution and signatures."""

"""Whether a prompt favours its majority label, which classes pay, and what cures it."""

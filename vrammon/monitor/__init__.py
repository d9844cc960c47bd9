"""The loop: sample, ask the policy, carry out, verify, emit events."""

"""Collect rollouts for online methods: sample completions from the policy, and give each its reward."""

"""The processes of a launch: how they find each other, share gradients and fail together."""

"""A recording as the checks see it: values and their edges, passes, weights and the axis of the batch."""

"""A whole recording at a glance, bounded in size however long the run was: what a report draws."""

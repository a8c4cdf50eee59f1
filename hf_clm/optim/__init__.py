"""The optimizer and the schedule, tried on a stand-in before the weights load."""

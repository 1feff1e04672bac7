"""AutoBCOS, with no setting chosen, against peers that are tuned for each task."""

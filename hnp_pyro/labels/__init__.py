"""Making few labels go further: unlabelled rows, "none of these", and what to label next."""

"""The methods that the paper compares against, one a file, behind the same contract as the HNP."""

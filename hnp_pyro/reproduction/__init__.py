"""The paper's tables and figures, on any data, with a model of your own as one more row."""

"""The generic executor: the model's own modules, traced into a program that a graph can replay."""

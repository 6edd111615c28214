"""A module for each notebook, and in it a grader for each exercise. See docs/exercises.md."""

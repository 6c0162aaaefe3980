"""Name the Flux jobs that rverify submits for its own ends. Others may read a job's name, but not its record."""

PLACEHOLDER_SUFFIX = " (placeholder)"
FOLLOW_UP_SUFFIX = " (follow-up)"
GIVEN_UP_NAME = "rverify-given-up"

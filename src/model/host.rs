//! The settings and limits of the place where a job would run.

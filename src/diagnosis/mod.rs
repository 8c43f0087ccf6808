//! Why a job failed or will fail, and what fixes it.

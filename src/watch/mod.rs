//! Running one job under close watch.

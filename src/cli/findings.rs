//! How findings are printed.

//! A log of JSON lines that rotates by size.

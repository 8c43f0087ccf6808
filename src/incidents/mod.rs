//! Records of limits that were reached.

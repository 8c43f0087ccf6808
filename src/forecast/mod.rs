//! When each limit will be reached.

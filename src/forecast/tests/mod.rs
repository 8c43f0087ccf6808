//! Tests of the forecaster on simulated usage.

mod culprits;
mod shapes;
mod staging;

mod culprits;
mod shapes;

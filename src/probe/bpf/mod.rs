//! Reading the kernel through BPF.

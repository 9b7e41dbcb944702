//! Readers of the text that kernels and other tools print.

pub mod procfs;

//! Readers of the text that kernels and other tools print.

pub mod clean;
pub mod conntrack;
pub mod procfs;
pub mod text;

//! Every touch of the kernel, and all `unsafe` code.

pub mod netns;
pub mod trace;

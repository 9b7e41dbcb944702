//! Facts about kernels and drivers, kept as data.

pub mod drivers;
pub mod healthy;
pub mod overlaps;

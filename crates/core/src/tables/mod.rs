//! Facts about kernels and drivers, kept as data.

pub mod bugs;
pub(crate) mod drivers;
pub mod healthy;
pub mod kernel;
pub(crate) mod overlaps;
mod sent_frees;

pub use drivers::bears_on_loss;

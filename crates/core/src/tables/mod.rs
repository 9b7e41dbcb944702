//! Facts about kernels and drivers, kept as data.

pub mod drivers;
pub mod healthy;
pub mod kernel;
mod sent_frees;
mod site;
pub mod tunnel_ports;

pub use drivers::bears_on_loss;
pub use site::Site;

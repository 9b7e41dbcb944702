//! Counting the entries of a connection tracking table, and what follows from the count.

mod count;
mod entry;
mod outlook;
mod piles;

pub use count::{Count, Timeouts};
pub use entry::{Entry, TCP, TcpState, Tuple, UDP, protocol_name, protocol_number};
pub use outlook::{CROWDED_PERCENT, is_crowded};

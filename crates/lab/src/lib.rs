//! Real network faults in throw-away namespaces, with the truth as sender and receiver count it.
//!
//! [`Lab`] sets up and provokes the named [`FAULTS`], and [`compare`] holds a diagnosis against
//! their truth. The toolkit under them serves any test that needs a small network:
//!
//! ```no_run
//! use dropsleuth_lab::{Link, Netns, traffic};
//!
//! # fn main() -> anyhow::Result<()> {
//! let (client, server) = (Netns::new("client")?, Netns::new("server")?);
//! let link = Link::ipv4(1, (&client, "eth0"), (&server, "eth0"))?;
//! server.nft("table ip t { chain c { type filter hook input priority 0; policy drop; }; }")?;
//! let receiver = traffic::listen_udp(&server, link.far.at(9000))?;
//! traffic::send_udp(&client, link.far.at(9000), 100, 64)?;
//! assert_eq!(traffic::drain(&receiver)?, 0);
//! # Ok(()) }
//! ```

mod compare;
mod craft;
mod device;
mod faults;
mod flow;
mod host;
mod lab;
mod link;
mod netfilter;
mod netns;
mod overlay;
mod owner;
mod program;
mod root;
mod site;
pub mod traffic;
mod truth;
mod wait;

pub use compare::{Comparison, Row, compare};
pub use faults::{FAULTS, Fault};
pub use host::Unsupported;
pub use lab::Lab;
pub use link::{Family, Link, Port};
pub use netns::{Netns, remove_stale_namespaces};
pub use overlay::Overlay;
pub use owner::Owner;
pub use root::{is_root, skip, skip_without_root};
pub use truth::{Expected, Truth};
pub use wait::{stop_when, wait_until};

//! The connections that a simulation is given: made to a pattern, or read from a file.

mod capture;
mod events;
mod flows;
mod recorder;

pub use capture::from_capture;
pub use events::{from_events, is_event_log};
pub use flows::from_csv;

use crate::nat::Tuple;
use crate::table::State;
use crate::{Nanos, SECOND};

const FIRST_CLIENT_PORT: u32 = 32_768;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Connection {
    /// From the start of the load.
    pub start: Nanos,
    pub lifetime: Nanos,
    pub tuple: Tuple,
    /// The state in which its entry lingers afterwards.
    pub ending: State,
}

/// Evenly spaced connections to one destination. The clients take turns, and each walks through
/// its ports in order.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Steady {
    pub clients: u32,
    /// At most 65,536.
    pub ports: u32,
    /// New connections a second, over all clients.
    pub rate: f64,
    pub lifetime: Nanos,
    pub duration: Nanos,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Recorded {
    /// By start.
    connections: Vec<Connection>,
    clients: u32,
    tuples: u64,
    /// What the reader had to assume or leave out.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Load {
    Steady(Steady),
    Recorded(Recorded),
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("line {0}: {1}")]
    Line(usize, String),
    #[error("{0}")]
    Whole(String),
    #[error(transparent)]
    Capture(#[from] dropsleuth_packets::file::ReadError),
}

impl Load {
    pub fn connections(&self) -> u64 {
        match self {
            // The margin keeps rounding from adding a connection at the very end.
            Self::Steady(load) => {
                (load.duration as f64 * load.rate / SECOND as f64 - 1e-6).ceil().max(1.0) as u64
            }
            Self::Recorded(load) => load.connections.len() as u64,
        }
    }

    /// # Panics
    /// May, unless `index` is below [`Load::connections`].
    pub fn connection(&self, index: u64) -> Connection {
        let load = match self {
            Self::Steady(load) => load,
            Self::Recorded(load) => return load.connections[index as usize],
        };
        let clients = u64::from(load.clients);
        let first_port = FIRST_CLIENT_PORT.min(65_536 - load.ports);
        let port = first_port + (index / clients % u64::from(load.ports)) as u32;
        Connection {
            start: (index as f64 * SECOND as f64 / load.rate).round() as Nanos,
            lifetime: load.lifetime,
            tuple: Tuple { tenant: (index % clients) as u32, destination: 0, port: port as u16 },
            ending: State::Closed,
        }
    }

    pub fn duration(&self) -> Nanos {
        match self {
            Self::Steady(load) => load.duration,
            Self::Recorded(load) => load.connections.last().map_or(0, |last| last.start),
        }
    }

    pub fn clients(&self) -> u32 {
        match self {
            Self::Steady(load) => load.clients,
            Self::Recorded(load) => load.clients,
        }
    }

    /// How many different tuples it uses. No table ever holds more.
    pub fn tuples(&self) -> u64 {
        match self {
            Self::Steady(load) => {
                (u64::from(load.clients) * u64::from(load.ports)).min(self.connections())
            }
            Self::Recorded(load) => load.tuples,
        }
    }
}

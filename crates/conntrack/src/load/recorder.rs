//! Collects the connections that a reader finds.

use std::net::IpAddr;

use dropsleuth_core::census;
use foldhash::{HashMap, HashSet};

use super::{Connection, LoadError, Recorded};
use crate::nat::Tuple;
use crate::table::State;
use crate::{Nanos, SECOND};

/// A wider spread of start times means a wrong unit or a wrong clock.
const LONGEST_SPAN: Nanos = 366 * 86_400 * SECOND;

#[derive(Debug, Default)]
pub struct Recorder {
    clients: HashMap<IpAddr, u32>,
    destinations: HashMap<(u8, IpAddr, u16), u32>,
    pub connections: Vec<Connection>,
    pub notes: Vec<String>,
}

impl Recorder {
    /// Adds a connection that stays open until told otherwise, and gives its index.
    pub fn begin(&mut self, start: Nanos, protocol: u8, ends: census::Tuple) -> usize {
        let (clients, destinations) = (self.clients.len() as u32, self.destinations.len() as u32);
        let to = (protocol, ends.destination, ends.destination_port);
        let tuple = Tuple {
            tenant: *self.clients.entry(ends.source).or_insert(clients),
            destination: *self.destinations.entry(to).or_insert(destinations),
            port: ends.source_port,
        };
        self.connections.push(Connection {
            start,
            lifetime: Nanos::MAX,
            tuple,
            ending: State::Closed,
        });
        self.connections.len() - 1
    }

    pub fn end(&mut self, index: usize, at: Nanos, ending: State) {
        let connection = &mut self.connections[index];
        (connection.lifetime, connection.ending) = (at.saturating_sub(connection.start), ending);
    }

    pub fn finish(self) -> Result<Recorded, LoadError> {
        let mut connections = self.connections;
        connections.sort_by_key(|connection| connection.start);
        let (Some(&first), Some(&last)) = (connections.first(), connections.last()) else {
            return Err(LoadError::Whole("it holds no connection".into()));
        };
        if last.start - first.start > LONGEST_SPAN {
            let problem = "its connections start over more than a year; are all times in seconds?";
            return Err(LoadError::Whole(problem.into()));
        }
        connections.iter_mut().for_each(|connection| connection.start -= first.start);
        let tuples: HashSet<_> = connections.iter().map(|connection| connection.tuple).collect();
        let (clients, tuples) = (self.clients.len() as u32, tuples.len() as u64);
        Ok(Recorded { connections, clients, tuples, notes: self.notes })
    }
}
